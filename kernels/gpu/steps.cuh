// The bulk protocol. A step binds its operands, a thread each, then makes one
// fused pass, and then signals with a release.
#pragma once
#include "bulk.cuh"
#include "expose.cuh"
#include "nic.cuh"
#include "queue.cuh"

// A range of elements within a block. When merged, the channel's lanes share it.
struct Chunk {
  u64 start, count;
  bool merged;
};

// bind finds an operand's memory, waiting for a message or a slot if need be.
INLINE bool bind(const Args& a, const Channel& c, const Step& step, u32 index, Chunk chunk) {
  const Operand operand = c.operands()[step.first_operand + index];
  char*& at = ports()[index].at;
  Signal& signal = signals(a)[index];
  signal.at = nullptr;
  u64 offset = (block_start(a, operand.block) + chunk.start) * a.size;
  if (operand.link < 0) return at = (operand.buffer == INPUT ? a.src : a.dst) + offset, true;

  Link& link = links(a)[operand.link];
  u64 bytes = chunk.count * ((operand.outgoing ? step.partial : index < step.wide) ? a.wide_size : a.size);
  if (!chunk.merged || c.lane == 0) (operand.outgoing ? link.n.written : link.n.read) += bytes;
  if (operand.buffer != NO_BUFFER && link.peer[operand.buffer - INPUT]) {
    return at = (char*)link.peer[operand.buffer - INPUT] + offset, true;
  }
  if (!operand.outgoing) {
    u32 number = ++link.n.received;
    at = bulk_slot(a, link.in, number), signal = {&link.out->credit, number};
    u64 tag;
    if (!await_tag(a, link, number, tag)) return false;
    if (tag == stamp(call_tag(), number)) return true;
    at = a.dst + offset;  // a NIC has put it in its place, so there is nothing to copy
    return (lent_to_nic(link, OUTPUT) && step.kind == LAND && tag == stamp(~call_tag(), number)) || report(a.status, MISMATCH, link.rank);
  }
  u32 number = ++link.n.sent;
  if (!await_room(a, link, number, link.n.credit)) return false;
  Header* header = &link.out->headers[number % DEPTH];
  store_relaxed(&header->length, stamp(bytes, number));
  at = bulk_slot(a, link.out, number), signal = {&header->tag, stamp(call_tag(), number)};
  if (link.flags & NIC) {
    at = lent_to_nic(link, INPUT) && step.kind == LEND ? a.src + offset : at + (i64)link.outbox * OUTBOX_UNIT;
    store_line(&link.out->detours[number % DEPTH], (u64)at, operand.buffer == OUTPUT ? offset + 1 : 0);
  }
  return true;
}

// Untyped stands for the op of a transfer, which copies bytes to one place.
struct Untyped;
template <class Op> constexpr bool IS_UNTYPED = false;
template <> constexpr bool IS_UNTYPED<Untyped> = true;

template <class T> INLINE void copy(const Args& a, Bulk pass) {
  pass.srcs = 1, pass.wide = pass.partial = 0;
  pass.first_dst = 1 + (ports()[0].at == ports()[1].at);
  if (pass.first_dst <= pass.dsts) pass.run<IntSum<T>, true>(IntSum<T>(a));
}

template <class Op> INLINE bool run_step(const Args& a, const Channel& c, u32 index, Chunk chunk) {
  const Step& step = c.steps()[index];
  u32 total = step.srcs + step.dsts;
  bool ok = true, skewed = false;
#pragma unroll 1
  for (u32 o = threadIdx.x; o < total; o += blockDim.x) ok &= bind(a, c, step, o, chunk), skewed |= (u64)ports()[o].at % 16 != 0;
  skewed = __syncthreads_or(skewed || !ok);
  if (skewed && __syncthreads_or(!ok)) return false;

  u32 warps = blockDim.x / WARP;
  Bulk pass = {chunk.count, threadIdx.x / WARP, warps, nullptr, !skewed, step.srcs, step.dsts, step.wide, step.partial, step.srcs};
  if (chunk.merged) {
    pass.warp += c.lane * warps, pass.warps *= c.lanes;
    if (a.flags & DRAW_TILES) pass.tickets = &((Step*)(a.programs + c.number * a.program_bytes + sizeof(Program)))[index].tickets;
  }
  if constexpr (IS_UNTYPED<Op>) {
    bool words = ((u64)ports()[0].at | (u64)ports()[1].at | pass.count) % 4 == 0;
    words ? (pass.count /= 4, copy<u32>(a, pass)) : copy<u8>(a, pass);
  } else {
    reduces<Op>(a, step) ? pass.run(op_of<Op>(a, step)) : copy<typename Op::T>(a, pass);
  }
  // This puts the whole block's accesses before the signals. Credit needs no
  // release: every load of the slot has returned its value.
  __syncthreads();
#pragma unroll 1
  for (u32 o = threadIdx.x; o < total; o += blockDim.x) {
    const Signal signal = signals(a)[o];
    if (signal.at) o < step.srcs ? store_relaxed(signal.at, signal.value) : store_release(signal.at, signal.value);
  }
  return true;
}

// skipped says that the peer does this step's work on our exposed buffer.
INLINE bool skipped(const Args& a, const Channel& c, const Step& step) {
  if (step.kind < LEND) return false;
  const Operand& message = c.operands()[step.first_operand + (step.kind == LEND)];
  return links(a)[message.link].lent >> (step.kind == LEND ? INPUT : OUTPUT) & 1;
}

// run_steps runs the whole loop, or the one step that a gated launch asks for.
// When merged, no message is left to send, so each block is one chunk.
template <class Op> INLINE bool run_steps(const Args& a, Channel& c, bool merged) {
  if (threadIdx.x == 0) {
    c.first_step = 0, c.end_step = c.code->steps, c.last_round = a.rounds + c.code->max_lag - 1;
    if (a.only_step) c.first_step = a.only_step - 1, c.end_step = a.only_step, c.last_round = a.first_round;
    if (merged) c.first_step = c.code->merged_first, c.end_step = c.code->merged_end, c.last_round = 0;
  }
  __syncthreads();
  for (u64 round = a.first_round; round <= c.last_round; round++) {
    for (u32 s = c.first_step; s < c.end_step; s++) {
      const Step& step = c.steps()[s];
      Chunk chunk = {0, a.block_len, merged};
      if (!merged) {
        if (round - step.lag >= a.rounds || skipped(a, c, step)) continue;
        chunk = {((round - step.lag) * c.lanes + c.lane) * a.chunk_len, a.chunk_len, false};
      }
      chunk.count = clip(a, c.operands()[step.first_operand].step_block, chunk.start, chunk.count);
      if (chunk.count && !run_step<Op>(a, c, s, chunk)) return false;
    }
  }
  return true;
}

template <class Op> INLINE bool run_bulk(const Args& a, Channel& c) {
  bool expose = a.flags & EXPOSE;
  bool ok = !expose || exchange<offer, take_offer>(a, c);
  if (ok && a.flags & NIC_LOANS) lend_to_nics(a, c);
  ok = ok && run_steps<Op>(a, c, c.code->merged_end && (expose || !c.code->partners) && !a.only_step && all_exposed(a, c));
#pragma unroll 1
  for (u32 i = blockDim.x - 1 - threadIdx.x; i < a.link_count; i += blockDim.x) stored_link(a, i).n = links(a)[i].n;
  if (a.flags & NIC_LOANS) ok = recall_from_nics(a, c, ok);
  ok = ok && (!expose || exchange<give_back, get_back>(a, c));
  if (!ok && expose) exchange<withdraw, reclaim>(a, c);
  return ok;
}
