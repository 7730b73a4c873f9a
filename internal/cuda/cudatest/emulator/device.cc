// Initialisation, devices and contexts.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "driver.h"

std::mutex state;
__thread Device* current;

static Device devices[kMaxDevices];
static int device_count;

static const char* setting(const char* name, const char* fallback) {
  const char* value = getenv(name);
  return value && *value ? value : fallback;
}

bool p2p_is(const char* fault) { return strcmp(setting("GOCCL_TEST_P2P", ""), fault) == 0; }

bool p2p_is(const char* fault, int from, int to) {
  std::string list = "," + std::string(setting("GOCCL_TEST_P2P", "")) + ",", a = std::to_string(from), b = std::to_string(to);
  for (const std::string& pair : {a + ">" + b, a + "-" + b, b + "-" + a, std::string("all")}) {
    if (from != to && list.find("," + std::string(fault) + ":" + pair + ",") != std::string::npos) return true;
  }
  return false;
}

Device* device_at(int ordinal) { return ordinal >= 0 && ordinal < device_count ? &devices[ordinal] : nullptr; }

// Handles are never reused, so a stale one is always refused.
Handle new_handle() {
  static Handle last = 0x1000;
  return ++last;
}

API cuInit(unsigned flags) {
  Lock lock(state);
  char* end;
  long count = strtol(setting("GOCCL_TEST_GPUS", "1"), &end, 10);
  if (*end || count < 0 || count > kMaxDevices) {
    fprintf(stderr, "GPU emulator: GOCCL_TEST_GPUS must be a number from 0 to %d\n", kMaxDevices);
    return INVALID_VALUE;
  }
  if (flags) return INVALID_VALUE;
  device_count = count;
  for (int i = 0; i < count; i++) devices[i].ordinal = i;
  return count ? SUCCESS : NO_DEVICE;
}

API cuGetErrorName(int result, const char** name) {
#define NAME_CASE(error, value) \
  case value: *name = "CUDA_ERROR_" #error; return SUCCESS;
  switch (result) { ERRORS(NAME_CASE) }
  *name = nullptr;
  return INVALID_VALUE;
}

API cuCtxGetCurrent(Device** context) {
  *context = current;
  return SUCCESS;
}

API cuCtxSetCurrent(Device* context) {
  current = context;
  return SUCCESS;
}

API cuDeviceGetCount(int* count) {
  *count = device_count;
  return SUCCESS;
}

API cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return device_at(ordinal) ? SUCCESS : INVALID_DEVICE;
}

API cuDevicePrimaryCtxRetain(Device** context, int device) {
  const char* owner = setting("GOCCL_TEST_EXCLUSIVE", nullptr);
  if (owner && atoi(owner) != getpid()) return DEVICE_UNAVAILABLE;
  *context = device_at(device);
  return *context ? SUCCESS : INVALID_DEVICE;
}

API cuDeviceGetName(char* name, int size, int) {
  snprintf(name, size, "Emulated GPU");
  return SUCCESS;
}

// The domain is one that real machines are unlikely to have.
API cuDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "EEEE:%02X:00.0", device + 1);
  return SUCCESS;
}

API cuDeviceGetUuid_v2(char* uuid, int device) {
  memcpy(uuid, "goccl-emulated-", 15);
  uuid[15] = device;
  return SUCCESS;
}

API cuDeviceGetAttribute(int* value, int attribute, int) {
  enum { kSMs = 16, kMajor = 75, kMinor = 76, kVMM = 102, kPosixFD = 103, kStreamOps64 = 122, kMPS = 133 };
  switch (attribute) {
    case kSMs: *value = 8; break;
    case kMajor: *value = 9; break;
    case kMinor: *value = 0; break;
    case kVMM:
    case kPosixFD:
    case kStreamOps64: *value = 1; break;
    case kMPS: *value = strcmp(setting("GOCCL_TEST_MPS", ""), "1") == 0; break;
    default: return INVALID_VALUE;
  }
  return SUCCESS;
}

API cuDeviceCanAccessPeer(int* can, int device, int peer) {
  *can = device != peer && !p2p_is("deny") && !p2p_is("deny", device, peer);
  return SUCCESS;
}

API cuCtxEnablePeerAccess(Device* peer, unsigned flags) {
  ENTER_UNSAFE();
  if (flags || !peer) return INVALID_VALUE;
  if (peer == current || p2p_is("deny") || p2p_is("deny", current->ordinal, peer->ordinal)) return PEER_ACCESS_UNSUPPORTED;
  uint64_t bit = uint64_t{1} << peer->ordinal;
  if (current->enabled_peers & bit) return PEER_ACCESS_ALREADY_ENABLED;
  current->enabled_peers |= bit;
  return SUCCESS;
}
