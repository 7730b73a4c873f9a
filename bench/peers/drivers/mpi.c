// MPI's collectives on host memory. The MPI's own launcher starts the ranks.
#define _GNU_SOURCE
#include "sweep.h"

#include <dlfcn.h>
#include <limits.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

enum { CACHE_LINE = 64, PAGE = 4096 };

// The types that are summed, or MPI_DATATYPE_NULL, and those that are only moved.
static MPI_Datatype summed[TYPES], moved[TYPES];

static MPI_Request requests[2 * MAX_CALLS];
static int pending;

#define START(blocking, queued_form, ...) (c->queued ? queued_form(__VA_ARGS__, &requests[pending++]) : blocking(__VA_ARGS__))

// MPI's default error handler ends the job, so no call here returns an error.
static void run_call(struct rank *r, const struct call *c) {
	const MPI_Comm all = MPI_COMM_WORLD;
	const MPI_Datatype type = (reduces(c->collective) ? summed : moved)[c->type];
	int n = (int)c->count;
	bool root = r->rank == ROOT;
	const void *src = c->in_place ? MPI_IN_PLACE : c->src, *rooted_src = root ? src : c->src;
	switch (c->collective) {
	case ALL_REDUCE: START(MPI_Allreduce, MPI_Iallreduce, src, c->dst, n, type, MPI_SUM, all); break;
	case ALL_GATHER: START(MPI_Allgather, MPI_Iallgather, src, n, type, c->dst, n, type, all); break;
	case REDUCE_SCATTER: START(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, src, c->dst, n, type, MPI_SUM, all); break;
	case REDUCE: START(MPI_Reduce, MPI_Ireduce, rooted_src, root ? c->dst : NULL, n, type, MPI_SUM, ROOT, all); break;
	case ALL_TO_ALL: START(MPI_Alltoall, MPI_Ialltoall, src, n, type, c->dst, n, type, all); break;
	case GATHER: START(MPI_Gather, MPI_Igather, rooted_src, n, type, c->dst, n, type, ROOT, all); break;
	case SCATTER: START(MPI_Scatter, MPI_Iscatter, c->src, n, type, root && c->in_place ? MPI_IN_PLACE : c->dst, n, type, ROOT, all); break;
	case BROADCAST: // MPI's is always in place. The root copies last, which holds up no other rank.
		START(MPI_Bcast, MPI_Ibcast, root ? c->src : c->dst, n, type, ROOT, all);
		if (root && !c->in_place) memcpy(c->dst, c->src, c->count * type_size(c->type));
		break;
	case SEND_RECV: {
		int next = r->rank + 1 == r->size ? 0 : r->rank + 1, previous = (r->rank ? r->rank : r->size) - 1;
		if (!c->queued) {
			MPI_Sendrecv(src, n, type, next, 0, c->dst, n, type, previous, 0, all, MPI_STATUS_IGNORE);
			break;
		}
		MPI_Irecv(c->dst, n, type, previous, 0, all, &requests[pending++]);
		MPI_Isend(src, n, type, next, 0, all, &requests[pending++]);
		break;
	}
	case COLLECTIVES: abort();
	}
}

// MPI has no groups. Queued calls must end before their buffers are used again.
void run_group(struct rank *r, const struct call *calls, int count) {
	for (int i = 0; i < count; i++) run_call(r, &calls[i]);
	if (pending) MPI_Waitall(pending, requests, MPI_STATUSES_IGNORE);
	pending = 0;
}

// Open MPI passes over a UCC that fails to start. Its calls to UCC come through here, to show that it has not.
static int (*ucc_post)(void *request);
int ucc_collective_post(void *request) {
	if (!ucc_post) ucc_post = dlsym(RTLD_NEXT, "ucc_collective_post");
	return ucc_post(request);
}

// Returns type if this MPI can add its 1 to its 2, and MPI_DATATYPE_NULL if not.
static MPI_Datatype if_it_adds(MPI_Datatype type, uint16_t one, uint16_t three) {
	uint16_t sum = 0x4000;
	return MPI_Reduce_local(&one, &sum, 1, type, MPI_SUM) == MPI_SUCCESS && sum == three ? type : MPI_DATATYPE_NULL;
}

// Floats of 16 bits are extensions, and a header may declare one that its library cannot add.
static void find_types(const char *version) {
	moved[FLOAT32] = summed[FLOAT32] = MPI_FLOAT;
	moved[INT64] = summed[INT64] = MPI_INT64_T;
	moved[BFLOAT16] = moved[FLOAT16] = MPI_UINT16_T;
	summed[BFLOAT16] = summed[FLOAT16] = MPI_DATATYPE_NULL;
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
	MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
#ifdef MPIX_C_FLOAT16
	if (!ucc_post) summed[FLOAT16] = if_it_adds(MPIX_C_FLOAT16, 0x3c00, 0x4200); // UCC takes the call, and gives a wrong sum
#endif
#ifdef MPIX_BFLOAT16
	// Intel's MPIX_C_BF16 is the handle after MPIX_C_FLOAT16, and MPICH's header does not know it.
	summed[BFLOAT16] = if_it_adds(strstr(version, "Intel") ? MPIX_C_FLOAT16 + 1 : MPIX_BFLOAT16, 0x3f80, 0x4040);
#endif
	MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
	MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
}

const char *lacks(struct rank *r, const struct step *s) {
	return reduces(s->collective) && summed[s->type] == MPI_DATATYPE_NULL ? "cannot add this type" : NULL;
}

void rewrite(struct rank *r, char *buffer, int byte, size_t bytes) {
	for (size_t at = 0; at < bytes; at += CACHE_LINE) ((volatile char *)buffer)[at] = (char)byte;
}

void set_bytes(struct rank *r, char *buffer, int byte, size_t bytes) { memset(buffer, byte, bytes); }
void finish(struct rank *r) {}
void store(struct rank *r, char *buffer, const void *host, size_t bytes) { memcpy(buffer, host, bytes); }
const char *load(struct rank *r, const char *buffer, size_t bytes) { return buffer; }
void barrier(struct rank *r) { MPI_Barrier(MPI_COMM_WORLD); }

double greatest(struct rank *r, double value) {
	MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
	return value;
}

static void print_version(struct rank *r, const char *version) {
	greatest(r, 0);
	const char *wanted = getenv("OMPI_MCA_coll_ucc_enable"), *(*ucc_version)(void) = dlsym(RTLD_NEXT, "ucc_get_version_string");
	if (wanted && atoi(wanted) && !ucc_post) die("UCC is enabled, but MPI_Allreduce did not use it");
	if (r->rank == 0) printf("version %.*s%s%s\n", (int)strcspn(version, ",\n"), version, ucc_post ? " with UCC " : "", ucc_post ? ucc_version() : "");
}

static void *allocate(const struct options *o, size_t bytes) {
	char *memory;
	if (o->registered) {
		MPI_Alloc_mem(bytes + PAGE, MPI_INFO_NULL, &memory);
		return memory + -(uintptr_t)memory % PAGE;
	}
	if (posix_memalign((void **)&memory, PAGE, bytes)) die("cannot allocate %zu bytes", bytes);
	return memory;
}

int main(int argc, char **argv) {
	MPI_Init(&argc, &argv);
	struct options o = parse_options(argc, argv);
	for (const struct step *s = o.steps; s < o.steps + o.step_count; s++)
		if (s->bytes / type_size(s->type) > INT_MAX) die("%zu bytes exceed MPI's count", s->bytes);
	struct rank r = {.src = allocate(&o, o.max_bytes), .dst = allocate(&o, o.max_bytes), .tile = allocate(&o, TILE_BYTES), .result_first = true};
	MPI_Comm_rank(MPI_COMM_WORLD, &r.rank);
	MPI_Comm_size(MPI_COMM_WORLD, &r.size);
	if (r.size != o.ranks) die("the job has %d ranks, not %d: the launcher belongs to another MPI", r.size, o.ranks);
	static char version[MPI_MAX_LIBRARY_VERSION_STRING];
	int length;
	MPI_Get_library_version(version, &length);
	print_version(&r, version);
	find_types(version);
	bool right = sweep(&r, &o);
	MPI_Finalize();
	return !right;
}
