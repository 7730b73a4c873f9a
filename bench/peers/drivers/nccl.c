// NCCL's collectives with every rank on GPU 0, as threads or as forked processes.
#define _GNU_SOURCE
#include "sweep.h"

#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define CUDA(call) check_cuda(call, #call)
#define NCCL(call) check_nccl(call, #call)

// Where the ranks meet. It is mapped shared before any is started.
static struct meeting {
	ncclUniqueId id;
	atomic_long arrivals;
	double values[]; // one per rank
} *meeting;

static struct options options;

struct gpu {
	ncclComm_t comm;
	cudaStream_t stream;
	char *loaded; // TILE_BYTES, pinned
	long barriers;
};

static struct gpu *gpu(struct rank *r) { return r->driver; }

static void check_cuda(cudaError_t result, const char *call) {
	if (result != cudaSuccess) die("%s: %s", call, cudaGetErrorString(result));
}

static void check_nccl(ncclResult_t result, const char *call) {
	if (result != ncclSuccess) die("%s: %s: %s", call, ncclGetErrorString(result), ncclGetLastError(NULL));
}

static void run_call(struct rank *r, const struct call *c) {
	static const ncclDataType_t types[TYPES] = {[FLOAT32] = ncclFloat32, [BFLOAT16] = ncclBfloat16, [FLOAT16] = ncclFloat16, [INT64] = ncclInt64};
	const ncclDataType_t type = types[c->type];
	ncclComm_t comm = gpu(r)->comm;
	cudaStream_t stream = gpu(r)->stream;
	switch (c->collective) {
	case ALL_REDUCE: NCCL(ncclAllReduce(c->src, c->dst, c->count, type, ncclSum, comm, stream)); break;
	case ALL_GATHER: NCCL(ncclAllGather(c->src, c->dst, c->count, type, comm, stream)); break;
	case REDUCE_SCATTER: NCCL(ncclReduceScatter(c->src, c->dst, c->count, type, ncclSum, comm, stream)); break;
	case BROADCAST: NCCL(ncclBroadcast(c->src, c->dst, c->count, type, ROOT, comm, stream)); break;
	case REDUCE: NCCL(ncclReduce(c->src, c->dst, c->count, type, ncclSum, ROOT, comm, stream)); break;
	case ALL_TO_ALL: NCCL(ncclAlltoAll(c->src, c->dst, c->count, type, comm, stream)); break;
	case GATHER: NCCL(ncclGather(c->src, c->dst, c->count, type, ROOT, comm, stream)); break;
	case SCATTER: NCCL(ncclScatter(c->src, c->dst, c->count, type, ROOT, comm, stream)); break;
	case SEND_RECV:
		NCCL(ncclGroupStart());
		NCCL(ncclSend(c->src, c->count, type, (r->rank + 1) % r->size, comm, stream));
		NCCL(ncclRecv(c->dst, c->count, type, (r->rank + r->size - 1) % r->size, comm, stream));
		NCCL(ncclGroupEnd());
		break;
	case COLLECTIVES: abort();
	}
}

const char *lacks(struct rank *r, const struct step *s) { return NULL; }

void run_group(struct rank *r, const struct call *calls, int count) {
	if (count > 1) NCCL(ncclGroupStart());
	for (int i = 0; i < count; i++) run_call(r, &calls[i]);
	if (count > 1) NCCL(ncclGroupEnd());
}

void set_bytes(struct rank *r, char *buffer, int byte, size_t bytes) {
	CUDA(cudaMemsetAsync(buffer, byte, bytes, gpu(r)->stream));
}

void rewrite(struct rank *r, char *buffer, int byte, size_t bytes) { set_bytes(r, buffer, byte, bytes); }
void finish(struct rank *r) { CUDA(cudaStreamSynchronize(gpu(r)->stream)); }

void store(struct rank *r, char *buffer, const void *host, size_t bytes) {
	CUDA(cudaMemcpyAsync(buffer, host, bytes, cudaMemcpyHostToDevice, gpu(r)->stream));
	finish(r);
}

const char *load(struct rank *r, const char *buffer, size_t bytes) {
	CUDA(cudaMemcpyAsync(gpu(r)->loaded, buffer, bytes, cudaMemcpyDeviceToHost, gpu(r)->stream));
	finish(r);
	return gpu(r)->loaded;
}

// It polls, so that the ranks leave together. A rank that fails ends them all.
void barrier(struct rank *r) {
	long all = ++gpu(r)->barriers * r->size;
	atomic_fetch_add(&meeting->arrivals, 1);
	while (atomic_load(&meeting->arrivals) < all) sched_yield();
}

double greatest(struct rank *r, double value) {
	meeting->values[r->rank] = value;
	barrier(r);
	for (int rank = 0; rank < r->size; rank++)
		if (meeting->values[rank] > value) value = meeting->values[rank];
	barrier(r);
	return value;
}

// Collective. An allocation can block behind another rank's kernel, so all come before the first call.
static char *allocate(struct rank *r) {
	void *memory;
	if (!options.registered) {
		CUDA(cudaMalloc(&memory, options.max_bytes));
		return memory;
	}
	size_t page = NCCL_WIN_REQUIRED_ALIGNMENT, bytes = (options.max_bytes + page - 1) / page * page;
	ncclWindow_t window;
	NCCL(ncclMemAlloc(&memory, bytes));
	barrier(r);
	NCCL(ncclCommWindowRegister(gpu(r)->comm, memory, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
	barrier(r);
	return memory;
}

static void *run_rank(void *rank) {
	struct gpu g = {0};
	struct rank r = {.rank = (int)(intptr_t)rank, .size = options.ranks, .driver = &g};
	CUDA(cudaSetDevice(0));
	CUDA(cudaStreamCreateWithFlags(&g.stream, cudaStreamNonBlocking));
	CUDA(cudaMallocHost((void **)&r.tile, TILE_BYTES));
	CUDA(cudaMallocHost((void **)&g.loaded, TILE_BYTES));
	if (r.rank == 0) {
		int version;
		NCCL(ncclGetVersion(&version));
		printf("version NCCL %d.%d.%d\n", version / 10000, version / 100 % 100, version % 100);
		fflush(stdout);
		NCCL(ncclGetUniqueId(&meeting->id));
	}
	barrier(&r);
	NCCL(ncclCommInitRank(&g.comm, r.size, meeting->id, r.rank));
	barrier(&r);
	r.src = allocate(&r);
	r.dst = allocate(&r);
	barrier(&r);
	bool right = sweep(&r, &options);
	barrier(&r);
	// Nothing is in flight and rank 0 has flushed. Exiting is much quicker than NCCL's teardown.
	_exit(!right);
}

static _Noreturn void run_threads(void) {
	for (intptr_t rank = 1; rank < options.ranks; rank++) {
		pthread_t thread;
		if (pthread_create(&thread, NULL, run_rank, (void *)rank)) die("cannot start a thread for rank %d", (int)rank);
	}
	run_rank(0);
	abort();
}

// CUDA does not survive a fork, so the parent never touches it.
static int run_processes(void) {
	for (intptr_t rank = 0; rank < options.ranks; rank++) {
		pid_t child = fork();
		if (child < 0) die("cannot start a process for rank %d", (int)rank);
		if (child > 0) continue;
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		if (options.hosts) {
			char host[32];
			snprintf(host, sizeof host, "host%d", (int)rank);
			setenv("NCCL_HOSTID", host, 1);
		}
		run_rank((void *)rank);
	}
	for (int status; wait(&status) > 0;)
		if (status != 0) die("a rank ended with wait status %#x", status);
	return 0;
}

int main(int argc, char **argv) {
	options = parse_options(argc, argv);
	size_t bytes = sizeof *meeting + options.ranks * sizeof(double);
	meeting = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (meeting == MAP_FAILED) die("cannot map shared memory");
	if (options.processes) return run_processes();
	run_threads();
}
