// The bulk protocol. A wave of steps binds its operands, a thread each, then
// makes its passes side by side, and then signals with a release.
#pragma once
#include "bulk.cuh"
#include "copy.cuh"
#include "expose.cuh"
#include "nic.cuh"
#include "queue.cuh"

// skipped says that the peer does this step's work on our exposed buffer.
INLINE bool skipped(const Args& a, const Channel& c, const Step& step) {
  if (step.kind < LEND) return false;
  const Operand& message = c.operands()[step.first_operand + (step.kind == LEND)];
  return links(a)[message.link].lent >> (step.kind == LEND ? INPUT : OUTPUT) & 1;
}

// bind finds an operand's memory in a round, waiting for a message or a slot if need be.
INLINE bool bind(const Args& a, const Channel& c, const Step& step, u32 index, u64 round, Span& span, Signal& signal) {
  const Operand operand = c.operands()[step.first_operand + index];
  const u64 start = c.merged ? 0 : ((round - step.lag) * c.lanes + c.lane) * a.chunk_len;
  const u64 count = skipped(a, c, step) ? 0 : clip(a, operand.step_block, start, c.merged ? a.block_len : a.chunk_len);
  char*& at = span.at;
  span = {nullptr, count}, signal.at = nullptr;
  if (!count) return true;
  u64 offset = (block_start(a, operand.block) + start) * a.size;
  if (operand.link < 0) return at = (operand.buffer == INPUT ? a.src : a.dst) + offset, true;

  Link& link = links(a)[operand.link];
  u64 bytes = count * ((operand.outgoing ? step.partial : index < step.wide) ? a.wide_size : a.size);
  if (!c.merged || c.lane == 0) (operand.outgoing ? link.n.written : link.n.read) += bytes;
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

// pass does a wave's work. Several steps are copies to one place each, to which the warps are dealt.
template <class Op> INLINE void pass(const Args& a, const Channel& c, u32 first, u32 steps, bool aligned) {
  u32 warp = thread_index() / WARP, warps = thread_count() / WARP;
  Step* stored = nullptr;
  if (c.merged) {
    warp += c.lane * warps, warps *= c.lanes;
    if (a.flags & DRAW_TILES) stored = (Step*)(a.programs + c.number * a.program_bytes + sizeof(Program)) + first;
  }
  if constexpr (!IS_UNTYPED<Op>) {
    if (const Step& step = c.steps()[first]; reduces<Op>(a, step)) {
      const Crew crew = {warp, warps, stored ? &stored->tickets : nullptr};
      return Bulk{crew, aligned, step.srcs, step.dsts, step.wide, step.partial}.run(op_of<Op>(a, step));
    }
  }
#pragma unroll 1
  for (u32 s = warp % steps; s < steps; s += warps) {
    const Crew crew = {warp / steps, s < warps ? (warps - s + steps - 1) / steps : 1, stored ? &stored[s].tickets : nullptr};
    copy_spans(crew, spans() + 2 * s, c.steps()[first].dsts, a.size);
  }
}

template <class Op> INLINE bool run_wave(const Args& a, const Channel& c, u32 first, u32 steps, u64 round) {
  const Step* wave = c.steps() + first;
  const u32 total = steps * (wave->srcs + wave->dsts);
  bool ok = true, skewed = false;
#pragma unroll 1
  for (u32 o = thread_index(); o < total; o += thread_count()) {
    const u32 s = steps > 1 ? o / 2 : 0;
    ok &= bind(a, c, wave[s], o - 2 * s, round, spans()[o], signals(a)[o]);
    skewed |= (u64)spans()[o].at % 16 != 0;
  }
  skewed = __syncthreads_or(skewed || !ok);
  if (skewed && __syncthreads_or(!ok)) return false;
  pass<Op>(a, c, first, steps, !skewed);
  // This puts the whole block's accesses before the signals. Credit needs no
  // release: every load of the slot has returned its value.
  __syncthreads();
#pragma unroll 1
  for (u32 o = thread_index(); o < total; o += thread_count()) {
    const Signal signal = signals(a)[o];
    if (!signal.at) continue;
    c.operands()[wave->first_operand + o].outgoing ? store_release(signal.at, signal.value) : store_relaxed(signal.at, signal.value);
  }
  return true;
}

// run_steps runs the whole loop, or the one step that a gated launch asks for.
// When merged, no message is left to send, so each block is one chunk.
template <class Op> INLINE bool run_steps(const Args& a, Channel& c, bool merged) {
  if (thread_index() == 0) {
    c.merged = merged, c.first_step = 0, c.end_step = c.code->steps, c.last_round = a.rounds + c.code->max_lag - 1;
    if (a.only_step) c.first_step = a.only_step - 1, c.end_step = a.only_step, c.last_round = a.first_round;
    if (merged) c.first_step = c.code->merged_first, c.end_step = c.code->merged_end, c.last_round = 0;
  }
  __syncthreads();
  for (u64 round = a.first_round; round <= c.last_round; round++) {
    for (u32 s = c.first_step, steps; s < c.end_step; s += steps) {
      const Step& step = c.steps()[s];
      steps = step.wave < c.end_step - s ? step.wave : c.end_step - s;
      if ((c.merged || round - step.lag < a.rounds) && !run_wave<Op>(a, c, s, steps, round)) return false;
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
  for (u32 i = thread_count() - 1 - thread_index(); i < a.link_count; i += thread_count()) stored_link(a, i).n = links(a)[i].n;
  if (a.flags & NIC_LOANS) ok = recall_from_nics(a, c, ok);
  ok = ok && (!expose || exchange<give_back, get_back>(a, c));
  if (!ok && expose) exchange<withdraw, reclaim>(a, c);
  return ok;
}
