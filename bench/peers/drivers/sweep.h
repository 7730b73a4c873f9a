// The measuring method, shared by every peer's driver. A driver defines the
// functions under "Supplied by the driver" and calls sweep() on each rank.
#ifndef SWEEP_H
#define SWEEP_H

#include <stdbool.h>
#include <stddef.h>

enum collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, ALL_TO_ALL, SEND_RECV, GATHER, SCATTER, COLLECTIVES };

enum type { FLOAT32, BFLOAT16, FLOAT16, INT64, TYPES };

enum { ROOT = 0, MAX_CALLS = 1024 };

// step.go says what the fields and flags mean.
struct step {
	enum collective collective;
	enum type type;
	size_t bytes, offset;
	int calls;
	long iterations;
	char flags[8];
};

// One call, with NCCL's arguments. SEND_RECV sends to the next rank and receives from the previous.
struct call {
	enum collective collective;
	enum type type;
	char *dst, *src;
	size_t count; // in one rank's part, if a buffer has parts
	bool in_place, queued;
};

static inline size_t type_size(enum type t) { return t == INT64 ? 8 : t == FLOAT32 ? 4 : 2; }
static inline bool reduces(enum collective c) { return c == ALL_REDUCE || c == REDUCE_SCATTER || c == REDUCE; }

struct options {
	int ranks;       // -n: ranks to start, for drivers that have no launcher
	bool processes;  // -p: those ranks are processes, not threads
	bool hosts;      // -H: each process poses as a host of its own
	bool registered; // -R: buffers come from the library's own allocator
	int batches;     // -b: timed batches for each size, placement and waiting mode
	double limit;    // -t: microseconds to which a batch is cut, if positive
	struct step *steps; // the arguments
	int step_count;
	size_t max_bytes;
};

// Elements after which inputs repeat. It is prime, so that a chunk put at the
// wrong offset does not match.
enum { PERIOD = 8191 };
// Bytes that are written or compared at a time: a whole number of periods.
#define TILE_BYTES ((size_t)128 * PERIOD)

struct rank {
	int rank, size;
	char *src, *dst; // max_bytes each, in host or device memory
	char *tile;      // TILE_BYTES of host memory
	bool result_first; // an in-place REDUCE_SCATTER leaves its result in the first part, not the rank's
	void *driver;
};

struct options parse_options(int argc, char **argv);
// Returns false if any rank saw a wrong element. Rank 0 prints the samples.
bool sweep(struct rank *r, const struct options *o);
_Noreturn void die(const char *format, ...);

// Supplied by the driver.

// Returns why the library cannot run a step, or NULL if it can.
const char *lacks(struct rank *r, const struct step *s);
// These three may return before the work is done.
void run_group(struct rank *r, const struct call *calls, int count);
void rewrite(struct rank *r, char *buffer, int byte, size_t bytes);
void set_bytes(struct rank *r, char *buffer, int byte, size_t bytes);
// Waits for the three above.
void finish(struct rank *r);
void store(struct rank *r, char *buffer, const void *host, size_t bytes);
// Returns the buffer's contents, valid until the next load.
const char *load(struct rank *r, const char *buffer, size_t bytes);
void barrier(struct rank *r);
// Returns the greatest value that any rank passed.
double greatest(struct rank *r, double value);

#endif
