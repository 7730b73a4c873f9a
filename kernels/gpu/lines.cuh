// The protocol for small calls. A message travels as 16-byte lines, in which
// each 4 bytes of data share an atomic word with the message's flag, so nobody
// needs a fence.
//
// A round takes one chunk through all steps. Its operands are bound at once, a
// thread each; then each thread takes 8 bytes through the steps. So a round may
// put no more than DEPTH messages on a link, it sends them even if they are
// empty, and partial results must be as wide as elements.
#pragma once
#include "bulk.cuh"
#include "queue.cuh"

INLINE u32 message_number(const Link& link, const Operand& operand, u32 round) {
  return (operand.outgoing ? link.n.sent : link.n.received) + round * operand.per_round + operand.ordinal + 1;
}

// open_port binds an operand. An outgoing header goes ahead of its lines.
INLINE bool open_port(const Args& a, const Channel& c, u32 index, u32 round) {
  const Operand operand = c.operands()[index];
  u64 start = ((u64)round * c.lanes + c.lane) * a.chunk_len;
  u32 bytes = clip(a, operand.step_block, start, a.chunk_len) * a.size;
  if (operand.link < 0) {
    ports()[index] = {(operand.buffer == INPUT ? a.src : a.dst) + (block_start(a, operand.block) + start) * a.size, 0, bytes};
    return true;
  }
  Link& link = links(a)[operand.link];
  u32 number = message_number(link, operand, round);
  Inbox* inbox = operand.outgoing ? link.out : link.in;
  Header* header = &inbox->headers[number % DEPTH];
  ports()[index] = {line_slot(a, inbox, number), line_flag(number), bytes};
  if (!operand.outgoing) return true;
  u32 credit = link.n.credit;
  if (!await_room(a, link, number, credit)) return false;
  if (operand.ordinal == 0) stored_link(a, operand.link).n.credit = credit;
  store_line(header, stamp(call_tag(), number), stamp(LINES_BIT | (bytes + 7) / 8 * 16, number));
  return true;
}

// close_port follows the round's work. The last message on a link speaks for all.
INLINE void close_port(const Args& a, const Channel& c, u32 index, u32 round) {
  const Operand operand = c.operands()[index];
  if (operand.link < 0) return;
  Counters& stored = stored_link(a, operand.link).n;
  tally(operand.outgoing ? &stored.written : &stored.read, ports()[index].bytes);
  if (operand.ordinal + 1 != operand.per_round) return;
  const Link& link = links(a)[operand.link];
  u32 number = message_number(link, operand, round);
  (operand.outgoing ? stored.sent : stored.received) = number;
  if (!operand.outgoing) store_relaxed(&link.out->credit, number);
}

// check_header waits for the header of a port's incoming message, if it has one. One thread
// does that for all: across PCIe, loads of the same word take turns.
INLINE bool check_header(const Args& a, const Channel& c, u32 index) {
  const u32 flag = ports()[index].flag;
  if (!flag) return true;
  const Link& link = links(a)[c.operands()[index].link];
  u64 tag;
  return await_tag(a, link, flag, tag) && (tag == stamp(call_tag(), flag) || report(a.status, MISMATCH, link.rank));
}

// These serve plain memory that is misaligned, or ends within the unit.
template <class T> INLINE u64 load_ragged(const char* p, u32 bytes) {
  u64 v = 0;
#pragma unroll 1
  for (u32 i = 0; i < 8 && i < bytes; i += sizeof(T)) v |= (u64) * (const T*)(p + i) << 8 * i;
  return v;
}

template <class T> INLINE void store_ragged(char* p, u32 bytes, u64 v) {
#pragma unroll 1
  for (u32 i = 0; i < 8 && i < bytes; i += sizeof(T)) *(T*)(p + i) = v >> 8 * i;
}

template <class T> INLINE bool whole(const Port& port, u32 at) { return sizeof(T) == 8 || ((u64)port.at % 8 == 0 && at + 8 <= port.bytes); }

template <class T> INLINE void put(const Port port, u32 at, u64 v) {
  u64 flag = (u64)port.flag << 32;
  if (flag) {
    store_line(port.at + 2 * at, flag | (u32)v, flag | v >> 32);
  } else if (whole<T>(port, at)) {
    *(u64*)(port.at + at) = v;
  } else {
    store_ragged<T>(port.at + at, port.bytes - at, v);
  }
}

// Fetch is 8 bytes of a source on their way.
template <class T> struct Fetch {
  u64 low = 0, high = 0;

  INLINE void start(u32 index, u32 at) {
    const Port port = ports()[index];
    if (port.flag) {
      load_line(port.at + 2 * at, low, high);
    } else {
      low = whole<T>(port, at) ? *(const u64*)(port.at + at) : load_ragged<T>(port.at + at, port.bytes - at);
    }
  }

  // finish polls until the line has come, and leaves the data in low.
  INLINE bool finish(const Args& a, const Channel& c, u32 index, u32 at) {
    u32 flag = ports()[index].flag;
    if (!flag) return true;
    for (Patience patience{a.status}; low >> 32 != flag || high >> 32 != flag;) {
      const int& rank = links(a)[c.operands()[index].link].rank;
      if (!patience.lasts_for(rank)) return report(a.status, ABORTED, rank);
      load_line(ports()[index].at + 2 * at, low, high);
    }
    low = high << 32 | (u32)low;
    return true;
  }
};

// gather reduces 8 bytes of a step's sources, several of which are in flight at a time.
template <class Op> INLINE bool gather(const Args& a, const Channel& c, const Step& step, u32 at, u64& result) {
  using T = typename Op::T;
  using A = typename Op::A;
  constexpr int N = 8 / sizeof(T), S = 4;
  constexpr bool SAME_WIDTH = sizeof(A) == sizeof(T);
  const Op op(a);
  Pack<A, N> acc = {};
#pragma unroll 1
  for (u32 s = 0; s < step.srcs; s += S) {
    Fetch<T> fetches[S];
#pragma unroll
    for (int k = 0; k < S; k++) {
      if (s + k < step.srcs) fetches[k].start(step.first_operand + s + k, at);
    }
#pragma unroll
    for (int k = 0; k < S; k++) {
      if (s + k >= step.srcs) break;
      Fetch<T> fetch = fetches[k];
      if (!fetch.finish(a, c, step.first_operand + s + k, at)) return false;
      auto in = bit_cast<Pack<T, N>>(fetch.low);
#pragma unroll
      for (int e = 0; e < N; e++) {
        A value = op.widen(in.v[e]);
        if constexpr (SAME_WIDTH) value = s + k < step.wide ? bit_cast<A>(in.v[e]) : value;
        acc.v[e] = s + k == 0 ? value : op.combine(acc.v[e], value);
      }
    }
  }
  Pack<T, N> out;
#pragma unroll
  for (int e = 0; e < N; e++) {
    out.v[e] = op.finish(acc.v[e]);
    if constexpr (SAME_WIDTH) out.v[e] = step.partial ? bit_cast<T>(acc.v[e]) : out.v[e];
  }
  result = bit_cast<u64>(out);
  return true;
}

template <class Op> INLINE bool run_step(const Args& a, const Channel& c, const Step& step) {
  using T = typename Op::T;
  const u32 first = step.first_operand, bytes = ports()[first].bytes;
#pragma unroll 1
  for (u32 at = 8 * threadIdx.x; at < bytes; at += 8 * blockDim.x) {
    Fetch<T> fetch;
    if (reduces<Op>(a, step)) {
      if (!gather<Op>(a, c, step, at, fetch.low)) return false;
    } else if (fetch.start(first, at), !fetch.finish(a, c, first, at)) {
      return false;
    }
#pragma unroll 1
    for (u32 d = first + step.srcs; d < first + step.srcs + step.dsts; d++) put<T>(ports()[d], at, fetch.low);
  }
  return true;
}

// Every thread learns whether the round has succeeded.
template <class Op> INLINE bool run_round(const Args& a, const Channel& c) {
  bool ok = true;
#pragma unroll 1
  for (u32 s = 0; s < c.code->steps; s++) {
    const Step step = c.steps()[s];
    if (step.heeded) {
      // The last threads are the likeliest to have had nothing to send.
#pragma unroll 1
      for (u32 o = blockDim.x - 1 - threadIdx.x; ok && o < step.heeded; o += blockDim.x) ok = check_header(a, c, step.first_operand + o);
      if (__syncthreads_or(!ok)) return false;
    }
    ok = ok && run_step<Op>(a, c, step);
  }
  return !__syncthreads_or(!ok);
}

template <class Op> INLINE bool run_lines(const Args& a, const Channel& c) {
  const u32 operands = c.code->operands;
#pragma unroll 1
  for (u32 round = 0; round < a.rounds; round++) {
    bool ok = true;
#pragma unroll 1
    for (u32 o = threadIdx.x; o < operands; o += blockDim.x) ok &= open_port(a, c, o, round);
    if (__syncthreads_or(!ok) || !run_round<Op>(a, c)) return false;
#pragma unroll 1
    for (u32 o = threadIdx.x; o < operands; o += blockDim.x) close_port(a, c, o, round);
  }
  return true;
}
