// A thread block's shared memory, and the one way in which a thread waits.
#pragma once
#include "layout.cuh"

// An operand, once its place is known.
struct alignas(16) Port {
  char* at;
  u32 flag;   // of a message in lines; 0 for plain memory
  u32 bytes;  // only with lines
};

// A word in an inbox, and the value that it is due to have.
struct alignas(16) Signal {
  u64* at;
  u64 value;
};

// Shared memory holds a Channel, max_operands ports, as many signals, the
// links, and the program if it is short.
constexpr u32 CHANNEL_BYTES = 64;
INLINE Port* ports() { return (Port*)(shared_memory() + CHANNEL_BYTES); }
INLINE Signal* signals(const Args& a) { return (Signal*)(ports() + a.max_operands); }
INLINE Link* links(const Args& a) { return (Link*)(signals(a) + a.max_operands); }
INLINE char* program_cache(const Args& a) { return (char*)(links(a) + a.link_count); }

// The original of a link in shared memory.
INLINE Link& stored_link(const Args& a, u32 index) { return a.links[index * a.link_lanes + blockIdx.x]; }

// The block's place in the plan.
struct Channel {
  const Program* code;
  u32 number;
  u32 lane, lanes;  // this block among those that run the channel
  // The steps and rounds to run, in bulk.
  u32 first_step, end_step;
  u64 last_round;

  INLINE const Step* steps() const { return (const Step*)(code + 1); }
  INLINE const Operand* operands() const { return (const Operand*)(steps() + code->steps); }
  INLINE const u32* partners() const { return (const u32*)(operands() + code->operands); }
};

// clip returns how many of `count` elements from `start` a block has.
INLINE u64 clip(const Args& a, u32 block, u64 start, u64 count) {
  i64 in_block = a.block_len - start, in_buffer = a.count - block * a.block_len - start;
  i64 left = in_block < in_buffer ? in_block : in_buffer;
  return left <= 0 ? 0 : left < count ? left : count;
}

// stamp puts the low byte of a sequence number under a word. A word that is
// rewritten every few turns is then known to be current from itself alone.
INLINE u64 stamp(u64 word, u32 number) { return word << 8 | number % 256; }
INLINE bool stamped(u64 word, u32 number) { return (u8)word == (u8)number; }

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
  store_relaxed(fault == ABORTED ? &status->aborted : &status->fault, (u64)rank << 8 | fault);
  return false;
}
