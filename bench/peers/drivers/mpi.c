// MPI_Allreduce on host memory. The MPI's own launcher starts the ranks.
#define _GNU_SOURCE
#include "sweep.h"

#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CACHE_LINE = 64, PAGE = 4096 };

// MPI's default error handler ends the job, so no call here returns an error.
void all_reduce(struct rank *r, char *dst, const char *src, size_t count) {
	MPI_Allreduce(src == dst ? MPI_IN_PLACE : src, dst, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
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
	if (o.max_bytes / sizeof(float) > INT_MAX) die("%zu bytes exceed MPI_Allreduce's count", o.max_bytes);
	struct rank r = {.src = allocate(o.max_bytes), .dst = allocate(o.max_bytes), .tile = allocate(TILE_BYTES)};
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
