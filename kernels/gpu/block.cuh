// A thread block's shared memory, and the one way in which a thread waits.
#pragma once
#include "layout.cuh"

// An operand in lines, once its place is known.
struct alignas(16) Port {
  char* at;
  u32 flag;  // of a message; 0 for plain memory
  u32 bytes;
};

// The same in bulk.
struct alignas(16) Span {
  char* at;
  u64 count;  // elements; 0 if its step has nothing to do
};

// A word in an inbox, and the value that it is due to have.
struct alignas(16) Signal {
  u64* at;
  u64 value;
};

// Shared memory holds a Channel, the call's tag, a transfer's Args,
// max_operands ports or spans, as many signals, the links, and the program if it is short.
INLINE u64& call_tag() { return *(u64*)(shared_memory() + 56); }
INLINE Args& transfer_args() { return *(Args*)(shared_memory() + 64); }
INLINE Port* ports() { return (Port*)(shared_memory() + 320); }
INLINE Span* spans() { return (Span*)ports(); }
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
  bool merged;  // a chunk is a whole block, which the lanes share
  u64 last_round;

  INLINE const Step* steps() const { return (const Step*)(code + 1); }
  INLINE const Operand* operands() const { return (const Operand*)(steps() + code->steps); }
  INLINE const Partner* partners() const { return (const Partner*)(operands() + code->operands); }
};

INLINE u64 block_start(const Args& a, u32 block) { return a.bounds ? a.bounds[block] : block * a.block_len; }

// clip returns how many of `count` elements from `start` a block has.
INLINE u64 clip(const Args& a, u32 block, u64 start, u64 count) {
  u64 end = block_start(a, block + 1);
  i64 left = (end < a.count ? end : a.count) - block_start(a, block) - start;
  return left <= 0 ? 0 : left < count ? left : count;
}

// stamp puts the low byte of a sequence number under a word. A word that is
// rewritten every few turns is then known to be current from itself alone.
INLINE u64 stamp(u64 word, u32 number) { return word << 8 | number % 256; }
INLINE bool stamped(u64 word, u32 number) { return (u8)word == (u8)number; }

// report tells the host why the launch failed, and returns false.
INLINE bool report(Status* status, u32 fault, int rank) {
  store_relaxed(fault == ABORTED ? &status->aborted : &status->fault, (u64)rank << 8 | fault);
  return false;
}

// Patience ends a spin once the host raises the abort word to a given level, or
// says that the awaited rank has left. That is across PCIe, so it is read rarely.
struct Patience {
  Status* status;
  u64 level = ABORT;
  u32 spins = 0;

  INLINE bool due() { return relax(), ++spins % 256 == 0; }
  INLINE bool lasts() { return !due() || load_relaxed(&status->abort) < level; }
  INLINE bool lasts_for(const int& rank) {
    if (!due()) return true;
    u64 abort = load_relaxed(&status->abort), gone = load_relaxed((const u64*)(status + 1) + rank / 64);
    return gone >> rank % 64 & 1 ? report(status, GONE, rank) : abort < level;
  }
};
