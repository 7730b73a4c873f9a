// What a thread block does from its start to its end.
#pragma once
#include "lines.cuh"
#include "pieces.cuh"
#include "steps.cuh"

constexpr int THREADS = 512;

// load_state copies the lane's links and code to shared memory, one load a thread.
INLINE void load_state(const Args& a, const char* code) {
  constexpr u32 LINK_PIECES = sizeof(Link) / 16;
  const u32 link_pieces = a.link_count * LINK_PIECES;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < link_pieces + a.cached_bytes / 16; i += blockDim.x) {
    const uint4* piece = (const uint4*)code + (i - link_pieces);
    if (i < link_pieces) piece = (const uint4*)&stored_link(a, i / LINK_PIECES) + i % LINK_PIECES;
    ((uint4*)links(a))[i] = load16(piece);
  }
}

// enter returns false if the block must not run. Its loads overlap load_state's.
INLINE bool enter(const Args& a, const char* code) {
  Lane* lane = a.lanes + blockIdx.x;
  u32 busy = 0, failed = 0, calls = 0;
  await_previous_kernel();
  if (threadIdx.x == blockDim.x - 1) busy = swap_word(&lane->running, 1), failed = lane->failed, calls = lane->calls;
  if (code) load_state(a, code);
  if (threadIdx.x == blockDim.x - 1) {
    if (a.flags & NEW_CALL) lane->calls = ++calls;
    call_tag() = a.tag + (a.flags & NUMBERED ? calls * 0x9e3779b97f4a7c15 : 0);
  }
  if (busy || failed) report(a.status, busy ? OVERLAP : ABORTED, 0);
  return !__syncthreads_or(busy || failed);
}

INLINE void leave(const Args& a, bool ok) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  a.lanes[blockIdx.x].running = 0;
  if (!ok) a.lanes[blockIdx.x].failed = 1;
  if (a.flags & NOTIFY) {
    if (increment(&a.tally->finished) + 1 == a.finished_target) store_release(&a.status->done, a.finished_target);
  } else if (a.flags & COUNTED) {
    increment_blindly(&a.tally->finished);
  }
}

// In bulk the channel lies in shared memory. The pass needs the registers, and
// a spilled one is lost from L1 at every acquire.
INLINE Channel& shared_channel() { return *(Channel*)shared_memory(); }

template <class Op, bool IN_LINES> INLINE void run(const Args& a) {
  Channel c = {nullptr, 0, blockIdx.x, gridDim.x};
  if (a.channels > 1) c = {nullptr, blockIdx.x % a.channels, blockIdx.x / a.channels, gridDim.x / a.channels};
  const char* code = a.programs + c.number * a.program_bytes;
  c.code = (const Program*)(IN_LINES || a.cached_bytes ? program_cache(a) : code);
  if (!IN_LINES && threadIdx.x == 0) shared_channel() = c;
  bool ok = enter(a, code);
  if (ok && a.flags & PACK) copy_pieces(a, false), ok = meet_lanes(a);
  if constexpr (IN_LINES) {
    ok = ok && run_lines<Op>(a, c);
  } else {
    ok = ok && run_bulk<Op>(a, shared_channel());
  }
  if (ok && a.flags & UNPACK && (ok = meet_lanes(a))) copy_pieces(a, true);
  leave(a, ok);
}

// run_transfer runs one lane of a transfer, as if it were a launch of its own.
INLINE bool run_transfer(const Args& common, const Transfer& t, u32 lane) {
  Args& a = transfer_args();
  __syncthreads();
  if (threadIdx.x == 0) {
    a = common;
    a.src = t.src, a.dst = t.dst, a.count = a.block_len = t.count, a.rounds = t.rounds, a.chunk_len = t.chunk_len;
    a.src_views = a.dst_views = t.views, a.flags = t.flags;
    a.link_count = t.link != nullptr;
    a.links = t.link + lane - blockIdx.x;  // stored_link adds the block's number
    call_tag() = t.tag;
    shared_channel() = {(const Program*)program_cache(a), 0, lane, t.lanes};
  }
  __syncthreads();
  load_state(a, t.program);
  __syncthreads();
  return run_bulk<Untyped>(a, shared_channel());
}

// Both ends of a link take its transfers, and the lanes of each, in the same
// order. So they make progress however many blocks each end gives the link.
INLINE void run_transfers(const TransferArgs& args) {
  bool ok = enter(args.common, nullptr);
  for (u32 i = 0; ok && i < args.count; i++) {
    const Transfer& t = args.table ? args.table[i] : args.few[i];
    if (blockIdx.x - t.first_block >= t.blocks) continue;
    for (u32 lane = blockIdx.x - t.first_block; ok && lane < t.lanes; lane += t.blocks) ok = run_transfer(args.common, t, lane);
  }
  leave(args.common, ok);
}

// A table reaches device memory as the parameter of this kernel. Unlike a copy
// from pageable memory, that never waits for the stream, and can be captured.
INLINE void run_put(const PutArgs& put) {
  for (u32 i = threadIdx.x; i < put.count; i += blockDim.x) put.to[i] = put.words[i];
}
