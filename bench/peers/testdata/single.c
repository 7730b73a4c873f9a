// A library of one rank, for testing the sweep. FAULT in the environment makes
// its AllReduce misbehave.
#define _GNU_SOURCE
#include "sweep.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool fault(const char *name) { return strcmp(getenv("FAULT"), name) == 0; }

const char *lacks(struct rank *r, const struct step *s) { return s->type == BFLOAT16 ? "no bfloat16" : NULL; }

void run_group(struct rank *r, const struct call *calls, int count) {
	for (const struct call *c = calls; c < calls + count; c++) {
		bool faulty = c->count > 2 && c->collective == ALL_REDUCE;
		if (faulty && fault("hang")) pause();
		memmove(c->dst, c->src, (c->count - (faulty && fault("short"))) * type_size(c->type));
		if (faulty && fault("input") && !c->in_place) c->src[0] ^= 1;
	}
}

void set_bytes(struct rank *r, char *buffer, int byte, size_t bytes) { memset(buffer, byte, bytes); }
void rewrite(struct rank *r, char *buffer, int byte, size_t bytes) { memset(buffer, byte, bytes); }
void finish(struct rank *r) {}
void store(struct rank *r, char *buffer, const void *host, size_t bytes) { memcpy(buffer, host, bytes); }
const char *load(struct rank *r, const char *buffer, size_t bytes) { return buffer; }
void barrier(struct rank *r) {}
double greatest(struct rank *r, double value) { return value; }

int main(int argc, char **argv) {
	struct options o = parse_options(argc, argv);
	struct rank r = {.size = 1, .src = malloc(o.max_bytes), .dst = malloc(o.max_bytes), .tile = malloc(TILE_BYTES)};
	return !fault("silent") && !sweep(&r, &o);
}
