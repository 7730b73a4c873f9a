// MPI's collectives on host memory. The MPI's own launcher starts the ranks.
#define _GNU_SOURCE
#include "sweep.h"

#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64, PAGE = 4096 };

// MPI's default error handler ends the job, so no call here returns an error.
static void run_call(struct rank *r, const struct call *c) {
	const MPI_Comm all = MPI_COMM_WORLD;
	const MPI_Datatype type = MPI_FLOAT;
	int n = (int)c->count;
	bool root = r->rank == ROOT;
	const void *src = c->in_place ? MPI_IN_PLACE : c->src, *rooted_src = root ? src : c->src;
	switch (c->collective) {
	case ALL_REDUCE: MPI_Allreduce(src, c->dst, n, type, MPI_SUM, all); break;
	case ALL_GATHER: MPI_Allgather(src, n, type, c->dst, n, type, all); break;
	case REDUCE_SCATTER: MPI_Reduce_scatter_block(src, c->dst, n, type, MPI_SUM, all); break;
	case REDUCE: MPI_Reduce(rooted_src, root ? c->dst : NULL, n, type, MPI_SUM, ROOT, all); break;
	case ALL_TO_ALL: MPI_Alltoall(src, n, type, c->dst, n, type, all); break;
	case GATHER: MPI_Gather(rooted_src, n, type, c->dst, n, type, ROOT, all); break;
	case SCATTER: MPI_Scatter(c->src, n, type, root && c->in_place ? MPI_IN_PLACE : c->dst, n, type, ROOT, all); break;
	case BROADCAST: // MPI's is always in place. The root copies last, which holds up no other rank.
		MPI_Bcast(root ? c->src : c->dst, n, type, ROOT, all);
		if (root && !c->in_place) memcpy(c->dst, c->src, c->count * sizeof(float));
		break;
	case SEND_RECV: {
		int next = r->rank + 1 == r->size ? 0 : r->rank + 1, previous = (r->rank ? r->rank : r->size) - 1;
		MPI_Sendrecv(src, n, type, next, 0, c->dst, n, type, previous, 0, all, MPI_STATUS_IGNORE);
		break;
	}
	case COLLECTIVES: abort();
	}
}

// MPI has no groups.
void run_group(struct rank *r, const struct call *calls, int count) {
	for (int i = 0; i < count; i++) run_call(r, &calls[i]);
}

void rewrite(struct rank *r, char *buffer, int byte, size_t bytes) {
	for (size_t at = 0; at < bytes; at += CACHE_LINE) ((volatile char *)buffer)[at] = (char)byte;
}

void set_bytes(struct rank *r, char *buffer, int byte, size_t bytes) { memset(buffer, byte, bytes); }
void finish(struct rank *r) {}
void store(struct rank *r, char *buffer, const void *host, size_t bytes) { memcpy(buffer, host, bytes); }
const float *load(struct rank *r, const char *buffer, size_t bytes) { return (const float *)buffer; }
void barrier(struct rank *r) { MPI_Barrier(MPI_COMM_WORLD); }

double greatest(struct rank *r, double value) {
	MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	return value;
}

static void *allocate(size_t bytes) {
	void *memory;
	if (posix_memalign(&memory, PAGE, bytes)) die("cannot allocate %zu bytes", bytes);
	return memory;
}

int main(int argc, char **argv) {
	MPI_Init(&argc, &argv);
	struct options o = parse_options(argc, argv);
	if (o.max_bytes / sizeof(float) > INT_MAX) die("%zu bytes exceed MPI's count", o.max_bytes);
	struct rank r = {.src = allocate(o.max_bytes), .dst = allocate(o.max_bytes), .tile = allocate(TILE_BYTES), .result_first = true};
	MPI_Comm_rank(MPI_COMM_WORLD, &r.rank);
	MPI_Comm_size(MPI_COMM_WORLD, &r.size);
	if (r.size != o.ranks) die("the job has %d ranks, not %d: the launcher belongs to another MPI", r.size, o.ranks);
	if (r.rank == 0) {
		static char version[MPI_MAX_LIBRARY_VERSION_STRING];
		int length;
		MPI_Get_library_version(version, &length);
		printf("version %.*s\n", (int)strcspn(version, ",\n"), version);
	}
	bool right = sweep(&r, &o);
	MPI_Finalize();
	return !right;
}
