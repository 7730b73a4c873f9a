// Collectives over a list of steps. driver.go does the same for goccl, step for step.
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
// Bytes between the buffers of a group's calls, so that no library can take them for one.
enum { GROUP_GAP = 256 };

static const char *const type_names[TYPES] = {[FLOAT32] = "float32", [BFLOAT16] = "bfloat16", [FLOAT16] = "float16", [INT64] = "int64"};

static const struct {
	const char *name;
	bool parts, in_place;
} traits[COLLECTIVES] = {
	[ALL_REDUCE] = {"allreduce", false, true},
	[ALL_GATHER] = {"allgather", true, true},
	[REDUCE_SCATTER] = {"reducescatter", true, true},
	[BROADCAST] = {"broadcast", false, true},
	[REDUCE] = {"reduce", false, true},
	[ALL_TO_ALL] = {"alltoall", true, false},
	[SEND_RECV] = {"sendrecv", false, false},
	[GATHER] = {"gather", true, true},
	[SCATTER] = {"scatter", true, true},
};

// A step in one placement, ready to run on one rank.
struct trial {
	struct step step;
	int index; // of the step
	bool in_place;
	size_t input_bytes; // of each call
	struct call *calls;
};

// A run of bytes that holds whose input, from element origin on.
struct run {
	char *at;
	size_t bytes;
	int whose;
	size_t origin;
	enum type type;
};

void die(const char *format, ...) {
	va_list args;
	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputc('\n', stderr);
	_exit(1);
}

static size_t extent(struct step s) { return s.calls * (s.bytes + GROUP_GAP) - GROUP_GAP; }

static size_t skipped(struct step s) { return s.offset * type_size(s.type); }
static bool has(const struct step *s, char flag) { return strchr(s->flags, flag); }

static struct step parse_step(const char *text) {
	struct step s = {0};
	char name[16], type[16];
	if (sscanf(text, "%15[a-z]:%15[a-z0-9]:%zu:%zu:%d:%ld:%7[oibqwr]", name, type, &s.bytes, &s.offset, &s.calls, &s.iterations, s.flags) != 7 ||
	    s.calls < 1 || s.calls > MAX_CALLS || s.iterations < 1)
		die("%s is not COLLECTIVE:TYPE:BYTES:OFFSET:CALLS:ITERATIONS:FLAGS with 1 to %d calls and an iteration", text, MAX_CALLS);
	while (strcmp(traits[s.collective].name, name) != 0)
		if (++s.collective == COLLECTIVES) die("%s is not a collective", name);
	while (strcmp(type_names[s.type], type) != 0)
		if (++s.type == TYPES) die("%s is not a type", type);
	if (s.bytes % type_size(s.type) || (has(&s, 'i') && !traits[s.collective].in_place)) die("%s has part of an element, or cannot be in place", text);
	return s;
}

struct options parse_options(int argc, char **argv) {
	struct options o = {.ranks = 1, .batches = 1};
	for (int flag; (flag = getopt(argc, argv, "n:pHRb:t:")) != -1;) {
		switch (flag) {
		case 'n': o.ranks = atoi(optarg); break;
		case 'p': o.processes = true; break;
		case 'H': o.hosts = true; break;
		case 'R': o.registered = true; break;
		case 't': o.limit = atof(optarg); break;
		case 'b': o.batches = atoi(optarg); break;
		default: o.ranks = 0;
		}
	}
	o.step_count = argc - optind;
	if (o.ranks < 1 || o.batches < 1 || o.step_count < 1)
		die("usage: %s [-n RANKS] [-b BATCHES] [-t MICROSECONDS] [-pHR] STEP...", argv[0]);
	if (!(o.steps = calloc(o.step_count, sizeof *o.steps))) die("out of memory");
	for (int i = 0; i < o.step_count; i++) {
		struct step s = o.steps[i] = parse_step(argv[optind + i]);
		if (skipped(s) + extent(s) > o.max_bytes) o.max_bytes = skipped(s) + extent(s);
	}
	return o;
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

// A positive integer, small enough that the sum over all ranks is exact in any order.
static unsigned input(const struct rank *r, enum type type, uint64_t seed, int rank, size_t index) {
	uint64_t x = (seed * 65537 + rank) * PERIOD + index + 1;
	x *= 0x9e3779b97f4a7c15;
	x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
	return 1 + (x >> 40) % (type_size(type) == 2 ? 256 / r->size : 256);
}

// Stores an integer that the type holds exactly.
static void put(char *at, enum type type, unsigned value) {
	float single = value;
	uint32_t bits;
	memcpy(&bits, &single, sizeof bits);
	uint16_t half = !value ? 0 : type == BFLOAT16 ? bits >> 16 : (bits - (112 << 23)) >> 13;
	int64_t wide = value * INT64_C(0x100000001); // both halves count
	memcpy(at, type == INT64 ? (void *)&wide : type == FLOAT32 ? (void *)&single : (void *)&half, type_size(type));
}

// Fills r->tile with a rank's input, the SUM of all, or POISON, which no result equals.
static void make_tile(struct rank *r, uint64_t seed, struct run run) {
	size_t size = type_size(run.type), bytes = least(run.bytes, TILE_BYTES), period = PERIOD * size;
	for (size_t i = 0; i < least(bytes, period) / size; i++) {
		size_t index = (run.origin + i) % PERIOD;
		unsigned value = run.whose < 0 ? 0 : input(r, run.type, seed, run.whose, index);
		for (int rank = 0; run.whose == SUM && rank < r->size; rank++) value += input(r, run.type, seed, rank, index);
		put(r->tile + i * size, run.type, value);
	}
	for (size_t at = period; at < bytes; at += period) memcpy(r->tile + at, r->tile, least(bytes - at, period));
}

static void fill(struct rank *r, uint64_t seed, struct run run) {
	make_tile(r, seed, run);
	for (size_t at = 0; at < run.bytes; at += TILE_BYTES) store(r, run.at + at, r->tile, least(run.bytes - at, TILE_BYTES));
}

static size_t count_wrong(struct rank *r, uint64_t seed, struct run run) {
	make_tile(r, seed, run);
	size_t wrong = 0;
	for (size_t at = 0; at < run.bytes; at += TILE_BYTES) {
		size_t length = least(run.bytes - at, TILE_BYTES);
		const char *got = load(r, run.at + at, length);
		if (memcmp(got, r->tile, length) == 0) continue;
		for (size_t i = 0, size = type_size(run.type); i < length; i += size) wrong += memcmp(got + i, r->tile + i, size) != 0;
	}
	return wrong;
}

// Places a trial's calls. The smaller of a call's buffers lies at the rank's part of the larger.
static void lay_out(struct rank *r, struct trial *t) {
	enum collective c = t->step.collective;
	size_t part = traits[c].parts ? t->step.bytes / r->size : t->step.bytes, mine = r->rank * part;
	bool gathers = c == ALL_GATHER || c == GATHER;
	bool scatters = c == SCATTER || (c == REDUCE_SCATTER && !(t->in_place && r->result_first));
	t->input_bytes = gathers ? part : t->step.bytes;
	for (int i = 0; i < t->step.calls; i++) {
		size_t at = skipped(t->step) + i * (t->step.bytes + GROUP_GAP);
		char *dst = r->dst + at + (scatters ? mine : 0), *src = (t->in_place ? r->dst : r->src) + at + (gathers ? mine : 0);
		t->calls[i] = (struct call){c, t->step.type, dst, src, part / type_size(t->step.type), t->in_place, has(&t->step, 'q')};
	}
}

// Returns how many runs of call.count elements make up this rank's output.
static int output_parts(struct rank *r, struct call call) {
	if ((call.collective == REDUCE || call.collective == GATHER) && r->rank != ROOT) return 0;
	return call.collective == ALL_GATHER || call.collective == GATHER || call.collective == ALL_TO_ALL ? r->size : 1;
}

static struct run output(struct rank *r, struct call call, int part) {
	size_t bytes = call.count * type_size(call.type), mine = r->rank * call.count;
	char *at = call.dst + part * bytes;
	switch (call.collective) {
	case ALL_GATHER:
	case GATHER: return (struct run){at, bytes, part, 0, call.type};
	case ALL_TO_ALL: return (struct run){at, bytes, part, mine, call.type};
	case REDUCE_SCATTER: return (struct run){at, bytes, SUM, mine, call.type};
	case SCATTER: return (struct run){at, bytes, ROOT, mine, call.type};
	case BROADCAST: return (struct run){at, bytes, ROOT, 0, call.type};
	case SEND_RECV: return (struct run){at, bytes, (r->rank + r->size - 1) % r->size, 0, call.type};
	default: return (struct run){at, bytes, SUM, 0, call.type};
	}
}

static bool check(struct rank *r, const struct trial *t) {
	uint64_t seed = (uint64_t)(2 * t->index + t->in_place) << 20; // each call adds its index
	for (int i = 0; i < t->step.calls; i++) {
		struct call call = t->calls[i];
		size_t bytes = output_parts(r, call) * call.count * type_size(call.type);
		if (!t->in_place || bytes > t->input_bytes) fill(r, 0, (struct run){call.dst, bytes, POISON, 0, call.type});
		fill(r, seed + i, (struct run){call.src, t->input_bytes, r->rank, 0, call.type});
	}
	barrier(r);
	run_group(r, t->calls, t->step.calls);
	finish(r);
	barrier(r);
	size_t wrong = 0;
	for (int i = 0; i < t->step.calls; i++) {
		struct call call = t->calls[i];
		for (int part = 0; part < output_parts(r, call); part++) wrong += count_wrong(r, seed + i, output(r, call, part));
		if (!t->in_place) wrong += count_wrong(r, seed + i, (struct run){call.src, t->input_bytes, r->rank, 0, call.type});
	}
	if (wrong)
		fprintf(stderr, "rank %d: %s: %zu wrong elements at %zu bytes %s\n", r->rank, traits[t->step.collective].name, wrong,
			t->step.bytes, t->in_place ? "in place" : "out of place");
	return greatest(r, (double)wrong) == 0;
}

static double microseconds(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static int filler(const struct trial *t) { return t->in_place ? IN_PLACE_BYTE : OUT_OF_PLACE_BYTE; }

static void repeat(struct rank *r, const struct trial *t, bool waited, long iterations) {
	bool rewritten = has(&t->step, 'r');
	for (long n = 0; n < iterations; n++) {
		for (int i = 0; rewritten && i < t->step.calls; i++) rewrite(r, t->calls[i].src, filler(t), t->input_bytes);
		run_group(r, t->calls, t->step.calls);
		if (waited) finish(r);
	}
	finish(r);
}

// Returns the slowest rank's microseconds for each iteration.
static double time_batch(struct rank *r, const struct trial *t, bool waited, long iterations) {
	set_bytes(r, (t->in_place ? r->dst : r->src) + skipped(t->step), filler(t), extent(t->step));
	finish(r);
	barrier(r);
	repeat(r, t, waited, (iterations + 5) / 10);
	barrier(r);
	double start = microseconds();
	repeat(r, t, waited, iterations);
	double each = (microseconds() - start) / iterations;
	barrier(r);
	return greatest(r, each);
}

// Returns the step's iterations, or fewer if ever longer batches show that they would pass the limit.
static long fit(struct rank *r, const struct options *o, const struct trial *t, bool waited) {
	for (long n = 1; o->limit > 0 && n < t->step.iterations; n *= 4) {
		double each = time_batch(r, t, waited, n);
		if (each * n > o->limit / 4) return least(t->step.iterations, n > o->limit / each ? n : o->limit / each);
	}
	return t->step.iterations;
}

static void measure(struct rank *r, const struct options *o, const struct trial *t, bool waited) {
	long iterations = fit(r, o, t, waited);
	for (int batch = 0; batch < o->batches; batch++) {
		double each = time_batch(r, t, waited, iterations);
		if (r->rank == 0) printf("sample %d %d %d %.5f\n", t->index, t->in_place, waited, each);
		fflush(stdout);
	}
}

bool sweep(struct rank *r, const struct options *o) {
	// No timed call takes a page fault.
	set_bytes(r, r->src, OUT_OF_PLACE_BYTE, o->max_bytes);
	set_bytes(r, r->dst, OUT_OF_PLACE_BYTE, o->max_bytes);
	finish(r);
	barrier(r);
	if (r->rank == 0) puts("ready");
	fflush(stdout);
	struct call calls[MAX_CALLS];
	for (int i = 0; i < o->step_count; i++) {
		const struct step *s = &o->steps[i];
		const char *why = lacks(r, s);
		if (why && r->rank == 0) printf("lacks %d %s\n", i, why);
		fflush(stdout);
		for (int in_place = 0; !why && in_place < 2; in_place++) {
			if (!has(s, in_place ? 'i' : 'o')) continue;
			struct trial t = {.step = *s, .index = i, .in_place = in_place, .calls = calls};
			lay_out(r, &t);
			if (!check(r, &t)) return false;
			if (has(s, 'q')) measure(r, o, &t, false);
			if (has(s, 'b') || has(s, 'w')) measure(r, o, &t, true);
		}
	}
	return true;
}
