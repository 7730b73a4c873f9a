// Kernels that probe the emulator. Each takes the address of zeroed words.
static uint32_t* words(const void* args) { return *static_cast<uint32_t* const*>(args); }

// Counts the threads that do not see what the first thread stored.
static void broadcast(const void* args, bool barrier) {
  auto* shared = static_cast<uint32_t*>(emulated_shared());
  if (threadIdx.x == 0) *shared = blockIdx.x;
  if (barrier) __syncthreads();
  if (*shared != blockIdx.x) __atomic_fetch_add(words(args), 1, __ATOMIC_RELAXED);
}

extern "C" void with_barrier(const void* args) { broadcast(args, true); }

extern "C" void without_barrier(const void* args) { broadcast(args, false); }

// Every thread of the grid waits for all the others, then counts itself if two votes come out right.
extern "C" void meet(const void* args) {
  uint32_t* arrived = words(args) + 1;
  __atomic_fetch_add(arrived, 1, __ATOMIC_RELEASE);
  while (__atomic_load_n(arrived, __ATOMIC_ACQUIRE) < gridDim.x * blockDim.x) emulated_pause();
  if (__syncthreads_or(threadIdx.x == 1) && !__syncthreads_or(0)) __atomic_fetch_add(words(args), 1, __ATOMIC_RELAXED);
}

extern "C" void return_early(const void*) {
  if (threadIdx.x != 1) __syncthreads();
}

extern "C" void split_barrier(const void*) {
  if (threadIdx.x == 1) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}
