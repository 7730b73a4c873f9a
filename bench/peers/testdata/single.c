// A library of one rank, for testing the sweep. FAULT in the environment makes it misbehave.
#define _GNU_SOURCE
#include "sweep.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool fault(const char *name) { return strcmp(getenv("FAULT"), name) == 0; }

void all_reduce(struct rank *r, char *dst, const char *src, size_t count) {
	bool large = count > 2;
	if (large && fault("hang")) pause();
	memmove(dst, src, (count - (large && fault("short"))) * sizeof(float));
	if (large && fault("input") && src != dst) r->src[0] ^= 1;
}

void set_bytes(struct rank *r, char *buffer, int byte, size_t bytes) { memset(buffer, byte, bytes); }
void rewrite(struct rank *r, char *buffer, int byte, size_t bytes) { memset(buffer, byte, bytes); }
void finish(struct rank *r) {}
void store(struct rank *r, char *buffer, const void *host, size_t bytes) { memcpy(buffer, host, bytes); }
const float *load(struct rank *r, const char *buffer, size_t bytes) { return (const float *)buffer; }
void barrier(struct rank *r) {}
double greatest(struct rank *r, double value) { return value; }

int main(int argc, char **argv) {
	struct options o = parse_options(argc, argv);
	struct rank r = {.size = 1, .src = malloc(o.max_bytes), .dst = malloc(o.max_bytes), .tile = malloc(TILE_BYTES)};
	return !fault("silent") && !sweep(&r, &o);
}
