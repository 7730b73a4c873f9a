// Allocation, pinning, virtual memory, pointer attributes and copies.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>

#include "driver.h"

namespace {

constexpr size_t kDeviceBytes = size_t{16} << 30;
constexpr size_t kGranule = 2 << 20;
constexpr size_t kAlignment = 256;
constexpr int kPinned = 1, kPosixFD = 1, kOnDevice = 1, kReadWrite = 3;

enum class Kind { kAllocated, kRegistered, kReserved, kMapped, kOpened };

struct Range {
  Kind kind;
  size_t size;
  int ordinal;
  uint64_t id;
  int fd = -1;         // behind kAllocated
  Handle backing = 0;  // the Physical behind kMapped, or the inode behind kOpened
  bool stalls = false;
};

struct IpcHandle {
  uint64_t pid, fd, inode, size, unused[3], check;
};

// Memory from cuMemCreate.
struct Physical {
  int fd;
  size_t size;
  int ordinal;
  size_t charged_bytes;  // zero if imported
  int owner;             // the device that made it, in whichever process
  int references = 1;    // handles and mappings
};

struct Location {
  int type, id;
};

struct AllocationProp {
  int type, handle_types;
  Location location;
};

struct AccessDesc {
  Location location;
  int flags;
};

// Never destroyed: streams may still be running when the process exits.
auto& ranges = *new std::map<uintptr_t, Range>;  // by first address
auto& physicals = *new std::map<Handle, Physical>;

void* at(uintptr_t address) { return reinterpret_cast<void*>(address); }

size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// The last range that overlaps the given bytes, or null.
const std::pair<const uintptr_t, Range>* overlapping(uintptr_t address, size_t size) {
  auto next = ranges.lower_bound(address + size);
  if (next == ranges.begin()) return nullptr;
  --next;
  return address < next->first + next->second.size ? &*next : nullptr;
}

Range* range_at(uintptr_t address, Kind kind) {
  Range* range = lookup(ranges, address);
  return range && range->kind == kind ? range : nullptr;
}

// Maps inaccessible pages, at the given address unless that is zero. Returns zero on failure.
uintptr_t reserve(uintptr_t address, size_t size) {
  void* p = mmap(at(address), size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
  return p == MAP_FAILED ? 0 : reinterpret_cast<uintptr_t>(p);
}

// New device memory is not zero. Only its ends are soiled, to keep large allocations cheap.
void soil(void* memory, size_t size) {
  size_t part = std::min(size, size_t{1} << 20);
  memset(memory, kJunk, part);
  memset(static_cast<char*>(memory) + size - part, kJunk, part);
}

// The name tells other processes whose memory it is.
int new_memfd(size_t size, int owner) {
  int fd = memfd_create(("emulated-gpu-" + std::to_string(owner)).c_str(), MFD_CLOEXEC);
  if (fd >= 0 && ftruncate(fd, size) != 0) {
    close(fd);
    return -1;
  }
  return fd;
}

int owner_of(int fd) {
  char name[64] = {};
  int owner = -1;
  if (readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), name, sizeof name - 1) > 0) sscanf(name, "/memfd:emulated-gpu-%d", &owner);
  return owner;
}

// Makes a device's mapping of another's memory go wrong, as GOCCL_TEST_P2P asks.
bool impair(uintptr_t address, Range& range, const Physical& physical, int user) {
  auto is = [&](const char* fault) { return p2p_is(fault, user, physical.owner); };
  auto cover = [&](size_t offset, size_t size, int protection, int fd) {
    return mmap(at(address + offset), size, protection, MAP_PRIVATE | MAP_FIXED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0) != MAP_FAILED;
  };
  constexpr int kUsable = PROT_READ | PROT_WRITE;
  any_stalls |= range.stalls = is("stall");
  if (range.stalls || is("zeros")) return cover(0, range.size, kUsable, -1);
  if (is("drop")) return cover(0, range.size, kUsable, physical.fd);
  if (is("crash")) return cover(0, range.size, PROT_NONE, -1);
  for (size_t offset = kGranule * 3 / 2; is("corrupt") && offset < range.size; offset += kGranule) {
    if (!cover(offset, getpagesize(), kUsable, -1)) return false;
  }
  return true;
}

Result enqueue_copy(void* dst, const void* src, size_t size, Handle stream) {
  if (stalls(reinterpret_cast<uintptr_t>(dst)) || stalls(reinterpret_cast<uintptr_t>(src))) return enqueue(stream, hang);
  return enqueue(stream, [=] { memmove(dst, src, size); });
}

Result release(Handle handle) {
  Physical* physical = lookup(physicals, handle);
  if (!physical) return INVALID_VALUE;
  if (--physical->references) return SUCCESS;
  close(physical->fd);
  device_at(physical->ordinal)->used_bytes -= physical->charged_bytes;
  physicals.erase(handle);
  return SUCCESS;
}

// An allocation ends just before an inaccessible page, so that an overrun faults. Returns zero on failure.
uintptr_t map_allocation(int fd, size_t size) {
  size_t page = getpagesize(), span = round_up(size, page);
  uintptr_t start = reserve(0, span + page);
  if (!start || mmap(at(start), span, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) return 0;
  return start + span - round_up(size, kAlignment);
}

void unmap_allocation(uintptr_t address, size_t size) {
  size_t page = getpagesize();
  munmap(at(address / page * page), round_up(size, page) + page);
  ranges.erase(address);
}

uint64_t inode_of(int fd) {
  struct stat status;
  return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

bool any_stalls;

bool is_cuda_memory(uintptr_t address, size_t size) {
  auto* found = overlapping(address, 1);
  return found && found->second.kind != Kind::kReserved && size <= found->first + found->second.size - address;
}

bool stalls(uintptr_t address) {
  auto* found = overlapping(address, 1);
  return found && found->second.kind == Kind::kMapped && found->second.stalls;
}

void hang() {
  for (;;) pause();
}

API cuMemAlloc_v2(uintptr_t* address, size_t size) {
  ENTER_UNSAFE();
  if (size == 0) return INVALID_VALUE;
  if (size > kDeviceBytes - current->used_bytes) return OUT_OF_MEMORY;
  int fd = new_memfd(round_up(size, getpagesize()), current->ordinal);
  if (!(*address = map_allocation(fd, size))) {
    close(fd);
    return OUT_OF_MEMORY;
  }
  soil(at(*address), size);
  ranges[*address] = {Kind::kAllocated, size, current->ordinal, new_handle(), fd};
  current->used_bytes += size;
  return SUCCESS;
}

API cuMemFree_v2(uintptr_t address) {
  ENTER_UNSAFE();
  if (address == 0) return SUCCESS;
  synchronize_device(lock);
  Range* range = range_at(address, Kind::kAllocated);
  if (!range) return INVALID_VALUE;
  close(range->fd);
  device_at(range->ordinal)->used_bytes -= range->size;
  unmap_allocation(address, range->size);
  return SUCCESS;
}

API cuIpcGetMemHandle(IpcHandle* handle, uintptr_t address) {
  ENTER_UNSAFE();
  Range* range = range_at(address, Kind::kAllocated);
  if (!range) return INVALID_VALUE;
  *handle = {uint64_t(getpid()), uint64_t(range->fd), inode_of(range->fd), range->size, {}, ~range->size};
  return SUCCESS;
}

// A device opens a handle only once, and never one of its own process.
API cuIpcOpenMemHandle_v2(uintptr_t* address, IpcHandle handle, unsigned flags) {
  ENTER_UNSAFE();
  if (flags != 1 || handle.check != ~handle.size) return INVALID_VALUE;
  if (handle.pid == uint64_t(getpid())) return INVALID_CONTEXT;
  if (p2p_is("deny")) return PEER_ACCESS_UNSUPPORTED;
  for (auto& [_, range] : ranges) {
    if (range.kind == Kind::kOpened && range.backing == handle.inode && range.ordinal == current->ordinal) return ALREADY_MAPPED;
  }
  int fd = open(("/proc/" + std::to_string(handle.pid) + "/fd/" + std::to_string(handle.fd)).c_str(), O_RDWR | O_CLOEXEC);
  *address = inode_of(fd) == handle.inode ? map_allocation(fd, handle.size) : 0;
  close(fd);
  if (!*address) return INVALID_HANDLE;
  ranges[*address] = {Kind::kOpened, handle.size, current->ordinal, new_handle(), -1, handle.inode};
  return SUCCESS;
}

API cuIpcCloseMemHandle(uintptr_t address) {
  ENTER_UNSAFE();
  synchronize_device(lock);
  Range* range = range_at(address, Kind::kOpened);
  if (!range) return INVALID_VALUE;
  unmap_allocation(address, range->size);
  return SUCCESS;
}

API cuMemGetAddressRange_v2(uintptr_t* base, size_t* size, uintptr_t address) {
  ENTER();
  if (!is_cuda_memory(address, 1)) return NOT_FOUND;
  auto* found = overlapping(address, 1);
  *base = found->first, *size = found->second.size;
  return SUCCESS;
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER();
  *free = kDeviceBytes - current->used_bytes;
  *total = kDeviceBytes;
  return SUCCESS;
}

API cuMemHostRegister_v2(uintptr_t address, size_t size, unsigned) {
  ENTER_UNSAFE();
  if (!address || !size) return INVALID_VALUE;
  if (overlapping(address, size)) return HOST_MEMORY_ALREADY_REGISTERED;
  ranges[address] = {Kind::kRegistered, size, current->ordinal, new_handle()};
  return SUCCESS;
}

API cuMemHostGetDevicePointer_v2(uintptr_t* device_address, uintptr_t address, unsigned flags) {
  ENTER();
  *device_address = address;
  return !flags && is_cuda_memory(address, 1) ? SUCCESS : INVALID_VALUE;
}

API cuMemHostUnregister(uintptr_t address) {
  ENTER_UNSAFE();
  synchronize_device(lock);
  if (!range_at(address, Kind::kRegistered)) return HOST_MEMORY_NOT_REGISTERED;
  ranges.erase(address);
  return SUCCESS;
}

API cuMemGetAllocationGranularity(size_t* granule, const AllocationProp*, int) {
  *granule = kGranule;
  return SUCCESS;
}

API cuMemCreate(Handle* handle, size_t size, const AllocationProp* prop, uint64_t flags) {
  ENTER_UNSAFE();
  Device* device = device_at(prop->location.id);
  if (!device || !size || size % kGranule || flags) return INVALID_VALUE;
  if (prop->type != kPinned || prop->handle_types != kPosixFD || prop->location.type != kOnDevice) return INVALID_VALUE;
  if (size > kDeviceBytes - device->used_bytes) return OUT_OF_MEMORY;
  int fd = new_memfd(size, device->ordinal);
  if (fd < 0) return OPERATING_SYSTEM;
  void* view = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (view == MAP_FAILED) {
    close(fd);
    return OUT_OF_MEMORY;
  }
  soil(view, size);
  munmap(view, size);
  device->used_bytes += size;
  physicals[*handle = new_handle()] = {fd, size, device->ordinal, size, device->ordinal};
  return SUCCESS;
}

API cuMemRelease(Handle handle) {
  ENTER_UNSAFE();
  return release(handle);
}

API cuMemRetainAllocationHandle(Handle* handle, uintptr_t address) {
  ENTER_UNSAFE();
  auto* found = overlapping(address, 1);
  if (!found || found->second.kind != Kind::kMapped) return INVALID_VALUE;
  physicals[*handle = found->second.backing].references++;
  return SUCCESS;
}

API cuMemExportToShareableHandle(int* fd, Handle handle, int type, uint64_t flags) {
  ENTER();
  Physical* physical = lookup(physicals, handle);
  if (!physical || type != kPosixFD || flags) return INVALID_VALUE;
  *fd = dup(physical->fd);
  return *fd >= 0 ? SUCCESS : OPERATING_SYSTEM;
}

// Only a kernel driver can make a dma-buf, and no attribute promises one.
API cuMemGetHandleForAddressRange(void*, uintptr_t, size_t, int, uint64_t) { return NOT_SUPPORTED; }

API cuMemImportFromShareableHandle(Handle* handle, intptr_t fd, int type) {
  ENTER_UNSAFE();
  if (p2p_is("deny")) return NOT_PERMITTED;
  struct stat status;
  if (type != kPosixFD || fstat(fd, &status) != 0 || status.st_size == 0 || status.st_size % kGranule) return INVALID_VALUE;
  size_t size = status.st_size;
  int own = p2p_is("zeros") ? new_memfd(size, current->ordinal) : fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (own < 0) return OPERATING_SYSTEM;
  physicals[*handle = new_handle()] = {own, size, current->ordinal, 0, owner_of(fd)};
  return SUCCESS;
}

API cuMemAddressReserve(uintptr_t* address, size_t size, size_t, uintptr_t, uint64_t flags) {
  ENTER_UNSAFE();
  if (!size || size % kGranule || flags) return INVALID_VALUE;
  *address = reserve(0, size + getpagesize());
  if (!*address) return OUT_OF_MEMORY;
  ranges[*address] = {Kind::kReserved, size, current->ordinal, 0};
  return SUCCESS;
}

API cuMemAddressFree(uintptr_t address, size_t size) {
  ENTER_UNSAFE();
  Range* range = range_at(address, Kind::kReserved);
  if (!range || range->size != size) return INVALID_VALUE;
  munmap(at(address), size + getpagesize());
  ranges.erase(address);
  return SUCCESS;
}

// The mapping is inaccessible until cuMemSetAccess.
API cuMemMap(uintptr_t address, size_t size, size_t offset, Handle handle, uint64_t flags) {
  ENTER_UNSAFE();
  Range* range = range_at(address, Kind::kReserved);
  Physical* physical = lookup(physicals, handle);
  if (!range || !physical || range->size != size || flags) return INVALID_VALUE;
  if (offset || physical->size != size) return NOT_SUPPORTED;
  if (mmap(at(address), size, PROT_NONE, MAP_SHARED | MAP_FIXED, physical->fd, 0) == MAP_FAILED) return OUT_OF_MEMORY;
  *range = {Kind::kMapped, size, physical->ordinal, new_handle(), -1, handle};
  physical->references++;
  return SUCCESS;
}

API cuMemSetAccess(uintptr_t address, size_t size, const AccessDesc* access, size_t count) {
  ENTER_UNSAFE();
  Range* range = range_at(address, Kind::kMapped);
  if (!range || range->size != size || count != 1) return INVALID_VALUE;
  if (access->location.type != kOnDevice || access->flags != kReadWrite) return INVALID_VALUE;
  if (!device_at(access->location.id) || (access->location.id != range->ordinal && p2p_is("deny"))) return INVALID_DEVICE;
  const Physical& physical = physicals[range->backing];
  if (p2p_is("deny", access->location.id, physical.owner)) return INVALID_DEVICE;
  if (mprotect(at(address), size, PROT_READ | PROT_WRITE) != 0) return OUT_OF_MEMORY;
  bool imported = physical.charged_bytes == 0;  // else the owner uses this very mapping
  return !imported || impair(address, *range, physical, access->location.id) ? SUCCESS : OUT_OF_MEMORY;
}

// It waits for no work: a kernel that still uses the range faults.
API cuMemUnmap(uintptr_t address, size_t size) {
  ENTER_UNSAFE();
  Range* range = range_at(address, Kind::kMapped);
  if (!range || range->size != size) return INVALID_VALUE;
  range->kind = Kind::kReserved;
  release(range->backing);
  return reserve(address, size) ? SUCCESS : OUT_OF_MEMORY;
}

API cuPointerGetAttributes(unsigned count, const int* attributes, void** values, uintptr_t address) {
  enum { kMemoryType = 2, kBufferID = 7, kIsManaged = 8, kOrdinal = 9, kLegacyIPC = 10, kStart = 11, kSize = 12, kIsMapped = 13 };
  enum { kHostMemory = 1, kDeviceMemory = 2, kNoDevice = -2 };
  Lock lock(state);
  auto* found = is_cuda_memory(address, 1) ? overlapping(address, 1) : nullptr;
  Range range = found ? found->second : Range{Kind::kReserved, 0, kNoDevice, 0};
  for (unsigned i = 0; i < count; i++) {
    auto store = [&](auto value) { memcpy(values[i], &value, sizeof value); };
    switch (attributes[i]) {
      case kMemoryType: store(!found ? 0 : range.kind == Kind::kRegistered ? kHostMemory : kDeviceMemory); break;
      case kBufferID: store(range.id); break;
      case kLegacyIPC: store(found && range.kind == Kind::kAllocated); break;
      case kIsManaged: store(0); break;
      case kOrdinal: store(range.ordinal); break;
      case kStart: store(found ? found->first : 0); break;
      case kSize: store(range.size); break;
      case kIsMapped: store(found != nullptr); break;
      default: return INVALID_VALUE;
    }
  }
  return SUCCESS;
}

API cuMemcpyHtoDAsync_v2(uintptr_t dst, const void* src, size_t size, Handle stream) {
  ENTER();
  return is_cuda_memory(dst, size) ? enqueue_copy(at(dst), src, size, stream) : INVALID_VALUE;
}

API cuMemcpyDtoHAsync_v2(void* dst, uintptr_t src, size_t size, Handle stream) {
  ENTER();
  return is_cuda_memory(src, size) ? enqueue_copy(dst, at(src), size, stream) : INVALID_VALUE;
}

API cuMemcpyAsync(uintptr_t dst, uintptr_t src, size_t size, Handle stream) {
  ENTER();
  if (!is_cuda_memory(dst, size) || !is_cuda_memory(src, size)) return INVALID_VALUE;
  return enqueue_copy(at(dst), at(src), size, stream);
}

API cuMemsetD8Async(uintptr_t dst, unsigned char value, size_t size, Handle stream) {
  ENTER();
  if (!is_cuda_memory(dst, size)) return INVALID_VALUE;
  return enqueue(stream, [=] { memset(at(dst), value, size); });
}
