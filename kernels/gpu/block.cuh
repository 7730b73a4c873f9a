// A thread block's shared memory, and the one way in which a thread waits.
#pragma once
#include "layout.cuh"

// An operand, once its place is known.
struct alignas(16) Port {
  char* at;
  u32 flag;  // of a message in lines; 0 for plain memory
};

// What a thread tells a peer when the step's work is done.
struct Signal {
  u64* at;
  u64 value;
};

// Shared memory holds max_operands ports, as many signals, the links, and the
// program if it is short.
INLINE Port* ports() { return (Port*)shared_memory(); }
INLINE Signal* signals(const Args& a) { return (Signal*)(ports() + a.max_operands); }
INLINE Link* links(const Args& a) { return (Link*)(signals(a) + a.max_operands); }
INLINE char* program_cache(const Args& a) { return (char*)(links(a) + a.link_count); }

// Patience ends a spin once the host raises the abort word to a given level.
// That word is across PCIe, so it is read rarely.
struct Patience {
  const Status* status;
  u64 level = ABORT;
  u32 spins = 0;

  INLINE bool lasts() {
    relax();
    return ++spins % 256 != 0 || load_acquire(&status->abort) < level;
  }
};

// report tells the host why the launch failed, and returns false.
INLINE bool report(Status* status, u32 fault, int rank) {
  if (load_acquire(&status->fault) == 0) store_release(&status->fault, (u64)rank << 8 | fault);
  return false;
}
