// Float32 sum over a list of sizes. driver.go does the same for goccl, step for step.
#define _GNU_SOURCE
#include "sweep.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// The bytes that timed calls reduce. In place they are zeros, which stay zeros.
enum { OUT_OF_PLACE_BYTE = 0x3f, IN_PLACE_BYTE = 0 };
// Stand-ins for a rank in make_tile.
enum { SUM = -1, POISON = -2 };

void die(const char *format, ...) {
	va_list args;
	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputc('\n', stderr);
	_exit(1);
}

struct options parse_options(int argc, char **argv) {
	struct options o = {.ranks = 1, .batches = 1};
	for (int flag; (flag = getopt(argc, argv, "n:pHRrwb:")) != -1;) {
		switch (flag) {
		case 'n': o.ranks = atoi(optarg); break;
		case 'p': o.processes = true; break;
		case 'H': o.hosts = true; break;
		case 'R': o.registered = true; break;
		case 'r': o.rewrite = true; break;
		case 'w': o.waited = true; break;
		case 'b': o.batches = atoi(optarg); break;
		default: o.ranks = 0;
		}
	}
	o.step_count = argc - optind;
	if (o.ranks < 1 || o.batches < 1 || o.step_count < 1)
		die("usage: %s [-n RANKS] [-b BATCHES] [-pHRrw] BYTES:ITERATIONS...", argv[0]);
	if (!(o.steps = calloc(o.step_count, sizeof *o.steps))) die("out of memory");
	for (int i = 0; i < o.step_count; i++) {
		struct step *s = &o.steps[i];
		const char *text = argv[optind + i];
		if (sscanf(text, "%zu:%ld", &s->bytes, &s->iterations) != 2 || s->bytes % sizeof(float) || s->iterations < 1)
			die("%s is not BYTES:ITERATIONS with whole floats and at least one iteration", text);
		if (s->bytes > o.max_bytes) o.max_bytes = s->bytes;
	}
	return o;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

// An integer from 1 to 256: sums over 65536 ranks are exact in any order.
static float input(uint64_t seed, int rank, size_t index) {
	uint64_t x = (seed * 65537 + rank) * PERIOD + index + 1;
	x *= 0x9e3779b97f4a7c15;
	x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
	return (float)(1 + (x >> 56));
}

// Fills r->tile with a rank's input, the SUM of all, or POISON, which no sum equals.
static void make_tile(struct rank *r, uint64_t seed, int whose, size_t bytes) {
	size_t count = least(bytes, TILE_BYTES) / sizeof(float);
	for (size_t i = 0; i < least(count, PERIOD); i++) {
		float value = whose == POISON ? -1 : whose == SUM ? 0 : input(seed, whose, i);
		for (int rank = 0; whose == SUM && rank < r->size; rank++) value += input(seed, rank, i);
		r->tile[i] = value;
	}
	for (size_t at = PERIOD; at < count; at += PERIOD)
		memcpy(r->tile + at, r->tile, least(count - at, PERIOD) * sizeof(float));
}

static void fill(struct rank *r, char *buffer, uint64_t seed, int whose, size_t bytes) {
	make_tile(r, seed, whose, bytes);
	for (size_t at = 0; at < bytes; at += TILE_BYTES) store(r, buffer + at, r->tile, least(bytes - at, TILE_BYTES));
}

static size_t count_wrong(struct rank *r, const char *buffer, uint64_t seed, int whose, size_t bytes) {
	make_tile(r, seed, whose, bytes);
	size_t wrong = 0;
	for (size_t at = 0; at < bytes; at += TILE_BYTES) {
		size_t length = least(bytes - at, TILE_BYTES);
		const float *got = load(r, buffer + at, length);
		if (memcmp(got, r->tile, length) == 0) continue;
		for (size_t i = 0; i < length / sizeof(float); i++) wrong += got[i] != r->tile[i];
	}
	return wrong;
}

static bool check(struct rank *r, size_t bytes, bool in_place) {
	uint64_t seed = bytes + in_place;
	char *src = in_place ? r->dst : r->src;
	fill(r, src, seed, r->rank, bytes);
	if (!in_place) fill(r, r->dst, seed, POISON, bytes);
	barrier(r);
	all_reduce(r, r->dst, src, bytes / sizeof(float));
	finish(r);
	barrier(r);
	size_t wrong = count_wrong(r, r->dst, seed, SUM, bytes);
	if (!in_place) wrong += count_wrong(r, src, seed, r->rank, bytes);
	if (wrong)
		fprintf(stderr, "rank %d: %zu wrong elements at %zu bytes %s\n", r->rank, wrong, bytes, in_place ? "in place" : "out of place");
	return greatest(r, (double)wrong) == 0;
}

static double microseconds(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static void repeat(struct rank *r, const struct options *o, size_t bytes, bool in_place, bool waited, long calls) {
	char *src = in_place ? r->dst : r->src;
	for (long i = 0; i < calls; i++) {
		if (o->rewrite) rewrite(r, src, in_place ? IN_PLACE_BYTE : OUT_OF_PLACE_BYTE, bytes);
		all_reduce(r, r->dst, src, bytes / sizeof(float));
		if (waited) finish(r);
	}
	finish(r);
}

static void time_batch(struct rank *r, const struct options *o, struct step s, bool in_place, bool waited) {
	set_bytes(r, in_place ? r->dst : r->src, in_place ? IN_PLACE_BYTE : OUT_OF_PLACE_BYTE, s.bytes);
	finish(r);
	barrier(r);
	repeat(r, o, s.bytes, in_place, waited, (s.iterations + 5) / 10);
	barrier(r);
	double start = microseconds();
	repeat(r, o, s.bytes, in_place, waited, s.iterations);
	double each = (microseconds() - start) / s.iterations;
	barrier(r);
	each = greatest(r, each);
	if (r->rank == 0) printf("sample %zu %d %d %.5f\n", s.bytes, in_place, waited, each);
}

bool sweep(struct rank *r, const struct options *o) {
	// No timed call takes a page fault.
	set_bytes(r, r->src, OUT_OF_PLACE_BYTE, o->max_bytes);
	set_bytes(r, r->dst, OUT_OF_PLACE_BYTE, o->max_bytes);
	finish(r);
	for (int i = 0; i < o->step_count; i++) {
		for (int in_place = 0; in_place <= 1; in_place++) {
			if (!check(r, o->steps[i].bytes, in_place)) return false;
			for (int waited = 0; waited <= o->waited; waited++)
				for (int batch = 0; batch < o->batches; batch++) time_batch(r, o, o->steps[i], in_place, waited);
			fflush(stdout);
		}
	}
	return true;
}
