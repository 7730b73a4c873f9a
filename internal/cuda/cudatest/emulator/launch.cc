// Modules, kernel launches and stream memory operations.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "driver.h"

namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 << 10;
constexpr size_t kMaxArgumentBytes = 32764;
constexpr unsigned kMaxBatch = 255;

struct Function {
  Device* device;
  Kernel kernel;
};

struct LaunchExtra {
  uintptr_t buffer_key;
  const void* buffer;
  uintptr_t size_key;
  const size_t* size;
  uintptr_t end;
};

struct MemoryOp {
  int operation;
  uintptr_t address;
  uint64_t value;
  unsigned flags;
  uint64_t padding[2];
};

enum { kWait32 = 1, kWrite32 = 2, kWait64 = 4 };
enum { kAtLeast = 0, kAnyBit = 2 };

auto& modules = *new std::map<Handle, Device*>;
auto& functions = *new std::map<Handle, Function>;

// The kernels are linked into this library, or into that of AddKernels, which depends on it.
Kernel find_kernel(const char* name) {
  Dl_info self;
  dladdr(&state, &self);
  const char* more = getenv("GOCCL_TEST_KERNELS");
  return reinterpret_cast<Kernel>(dlsym(dlopen(more ? more : self.dli_fname, RTLD_NOW), name));
}

bool is_valid(const MemoryOp& op) {
  size_t width = op.operation == kWait64 ? 8 : 4;
  bool known = (op.operation == kWait32 && op.flags == kAtLeast) || (op.operation == kWait64 && op.flags == kAnyBit) ||
               (op.operation == kWrite32 && op.flags == 0);
  return known && op.address % width == 0 && is_cuda_memory(op.address, width);
}

void perform(const MemoryOp& op) {
  auto* word = reinterpret_cast<uint32_t*>(op.address);
  auto* wide = reinterpret_cast<uint64_t*>(op.address);
  uint32_t value = op.value;
  unsigned spins = 0;
  switch (op.operation) {
    case kWrite32:
      __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
      break;
    case kWait32:
      while (static_cast<int32_t>(__atomic_load_n(word, __ATOMIC_ACQUIRE) - value) < 0) back_off(spins);
      break;
    case kWait64:
      while (!(__atomic_load_n(wide, __ATOMIC_ACQUIRE) & op.value)) back_off(spins);
      break;
  }
}

}  // namespace

API cuModuleLoadData(Handle* module, const void*) {
  ENTER_UNSAFE();
  synchronize_device(lock);
  modules[*module = new_handle()] = current;
  return SUCCESS;
}

API cuModuleGetFunction(Handle* function, Handle module, const char* name) {
  ENTER_UNSAFE();
  Device** device = lookup(modules, module);
  if (!device || *device != current) return INVALID_HANDLE;
  Kernel kernel = find_kernel(name);
  if (!kernel) return NOT_FOUND;
  functions[*function = new_handle()] = {current, kernel};
  return SUCCESS;
}

API cuFuncLoad(Handle function) {
  ENTER_UNSAFE();
  return functions.count(function) ? SUCCESS : INVALID_HANDLE;
}

API cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Handle function, int threads, size_t shared_bytes) {
  ENTER();
  if (!functions.count(function)) return INVALID_HANDLE;
  *blocks = static_cast<unsigned>(threads) <= kMaxThreads && shared_bytes <= kMaxSharedBytes ? 2 : 0;
  return SUCCESS;
}

// The attributes that follow only let a kernel start early, which it need not.
struct LaunchConfig {
  unsigned blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes;
  Handle stream;
};

API cuLaunchKernelEx(const LaunchConfig* config, Handle handle, void** params, const LaunchExtra* extra) {
  ENTER();
  const unsigned blocks = config->blocks, threads = config->threads, shared_bytes = config->shared_bytes;
  Function* function = lookup(functions, handle);
  if (!function || function->device != current) return INVALID_HANDLE;
  if (!blocks || !threads || threads > kMaxThreads || shared_bytes > kMaxSharedBytes) return INVALID_VALUE;
  if (config->grid_y * config->grid_z * config->block_y * config->block_z != 1 || params || !extra) return NOT_SUPPORTED;
  if (extra->buffer_key != 1 || extra->size_key != 2 || extra->end != 0) return INVALID_VALUE;
  if (!extra->buffer || *extra->size > kMaxArgumentBytes) return INVALID_VALUE;
  static const char* log = getenv("GOCCL_TEST_LAUNCHES");
  if (log) std::ofstream(log + std::to_string(getpid()), std::ios::app) << blocks << '\n';
  auto* bytes = static_cast<const char*>(extra->buffer);
  std::vector<char> args(bytes, bytes + *extra->size);
  for (size_t at = 0; any_stalls && at + sizeof(uintptr_t) <= args.size(); at += sizeof(uintptr_t)) {
    uintptr_t word;
    memcpy(&word, &args[at], sizeof word);
    if (stalls(word)) return enqueue(config->stream, hang);
  }
  return enqueue(config->stream, [=, kernel = function->kernel] { run_grid(kernel, args.data(), blocks, shared_bytes); });
}

API cuStreamBatchMemOp_v2(Handle stream, unsigned count, const MemoryOp* first, unsigned flags) {
  ENTER();
  if (!count || count > kMaxBatch || flags) return INVALID_VALUE;
  std::vector<MemoryOp> ops(first, first + count);
  for (const MemoryOp& op : ops) {
    if (!is_valid(op)) return INVALID_VALUE;
  }
  return enqueue(stream, [ops] {
    for (const MemoryOp& op : ops) perform(op);
  });
}
