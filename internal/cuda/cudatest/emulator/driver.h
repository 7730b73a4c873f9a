// A stand-in for libcuda on host memory, with just the calls that package cuda
// makes. Where the real driver may either wait for the device or not, or either
// refuse a call or not, it takes the course that shows a caller's mistake.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

#define API extern "C" Result

// Values and, after CUDA_ERROR_, names of CUresult.
#define ERRORS(X)                        \
  X(INVALID_VALUE, 1)                    \
  X(OUT_OF_MEMORY, 2)                    \
  X(DEVICE_UNAVAILABLE, 46)              \
  X(NO_DEVICE, 100)                      \
  X(INVALID_DEVICE, 101)                 \
  X(INVALID_CONTEXT, 201)                \
  X(ALREADY_MAPPED, 208)                 \
  X(PEER_ACCESS_UNSUPPORTED, 217)        \
  X(OPERATING_SYSTEM, 304)               \
  X(INVALID_HANDLE, 400)                 \
  X(ILLEGAL_STATE, 401)                  \
  X(NOT_FOUND, 500)                      \
  X(NOT_READY, 600)                      \
  X(PEER_ACCESS_ALREADY_ENABLED, 704)    \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
  X(HOST_MEMORY_NOT_REGISTERED, 713)     \
  X(NOT_PERMITTED, 800)                  \
  X(NOT_SUPPORTED, 801)                  \
  X(STREAM_CAPTURE_UNSUPPORTED, 900)     \
  X(STREAM_CAPTURE_INVALIDATED, 901)     \
  X(STREAM_CAPTURE_MERGE, 902)           \
  X(STREAM_CAPTURE_UNMATCHED, 903)       \
  X(STREAM_CAPTURE_UNJOINED, 904)        \
  X(STREAM_CAPTURE_ISOLATION, 905)       \
  X(CAPTURED_EVENT, 907)                 \
  X(STREAM_CAPTURE_WRONG_THREAD, 908)

#define ENUMERATOR(name, value) name = value,
enum Result { SUCCESS = 0, ERRORS(ENUMERATOR) };

constexpr int kMaxDevices = 64;
constexpr unsigned char kJunk = 0xA5;

using Handle = uintptr_t;
using Work = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;

// A device and its primary context.
struct Device {
  int ordinal;
  size_t used_bytes;
  uint64_t enabled_peers;  // a bit per ordinal
  Handle default_stream;   // zero until first used
};

// device.cc

extern std::mutex state;  // guards all of the driver's state; Work runs without it
extern __thread Device* current;
Device* device_at(int ordinal);  // null if there is none
Handle new_handle();
bool p2p_is(const char* fault);                   // for all memory that is imported
bool p2p_is(const char* fault, int from, int to);  // for one device's use of another's memory

// Begins a call that needs a context.
#define ENTER()     \
  Lock lock(state); \
  if (!current) return INVALID_CONTEXT

// Begins a call that a global-mode capture forbids unless the thread is relaxed.
#define ENTER_UNSAFE() \
  ENTER();             \
  if (breaks_capture()) return STREAM_CAPTURE_UNSUPPORTED

// Returns the value for key, or null.
template <class Map>
typename Map::mapped_type* lookup(Map& map, typename Map::key_type key) {
  auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

// stream.cc

Result enqueue(Handle stream, Work work);  // or records it, during a capture
void synchronize_device(Lock& lock);
bool breaks_capture();

// memory.cc

bool is_cuda_memory(uintptr_t address, size_t size);
extern bool any_stalls;
bool stalls(uintptr_t address);
void hang();  // the Work of whatever touches an address that stalls

// block.cc

using Kernel = void (*)(const void* args);
void run_grid(Kernel kernel, const void* args, unsigned blocks, size_t shared_bytes);
void back_off(unsigned& spins);  // one turn of a spin loop: yields, or sleeps after many
