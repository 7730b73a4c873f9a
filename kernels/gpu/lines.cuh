// The protocol for small calls. A message travels as 16-byte lines, in which
// each 4 bytes of data share an atomic word with the message's flag, so nobody
// needs a fence.
//
// A round takes one chunk through all steps. Its operands are bound at once, a
// thread each; then each thread takes 8 bytes through the steps on its own. So
// a round may put no more than DEPTH messages on a link, it sends them even if
// they are empty, and partial results must be as wide as elements.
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
  signals(a)[index] = {&header->tag, stamp(call_tag(), number)};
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

// IN_FLIGHT is how many sources a thread loads at a time.
constexpr u32 IN_FLIGHT = 4;

// fetch loads 8 bytes of the ports first + k * stride, for each bit k of wanted. It
// polls all the lines that are late at once, until they and their headers have come.
template <class T> INLINE bool fetch(const Args& a, const Channel& c, u32 first, u32 stride, u32 wanted, u32 at, u64 (&data)[IN_FLIGHT]) {
  for (Patience patience{a.status};;) {
    u64 high[IN_FLIGHT] = {}, tag[IN_FLIGHT] = {};
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      if (!(wanted >> k & 1)) continue;
      const Port port = ports()[first + k * stride];
      if (port.flag) {
        load_line(port.at + 2 * at, data[k], high[k]);
        tag[k] = load_relaxed(signals(a)[first + k * stride].at);
      } else {
        data[k] = whole<T>(port, at) ? *(const u64*)(port.at + at) : load_ragged<T>(port.at + at, port.bytes - at);
        wanted -= 1 << k;
      }
    }
    u32 late = 0;
    bool foreign = false;
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      if (!(wanted >> k & 1)) continue;
      const u32 index = first + k * stride, flag = ports()[index].flag;
      const bool expected = tag[k] == signals(a)[index].value;
      if (expected && data[k] >> 32 == flag && high[k] >> 32 == flag) {
        data[k] = high[k] << 32 | (u32)data[k], wanted -= 1 << k;
      } else if (!foreign) {
        late = index, foreign = !expected && stamped(tag[k], flag);
      }
    }
    if (!wanted) return true;
    const int& rank = links(a)[c.operands()[late].link].rank;
    if (foreign || !patience.lasts_for(rank)) return report(a.status, foreign ? MISMATCH : ABORTED, rank);
  }
}

INLINE u32 first_bits(u32 count) { return (1 << (count < IN_FLIGHT ? count : IN_FLIGHT)) - 1; }

// reduce_unit takes 8 bytes through a step.
template <class Op> INLINE bool reduce_unit(const Args& a, const Channel& c, const Step& step, u32 at) {
  using T = typename Op::T;
  using A = typename Op::A;
  constexpr int N = 8 / sizeof(T);
  constexpr bool SAME_WIDTH = sizeof(A) == sizeof(T);
  const Op op(a);
  Pack<A, N> acc = {};
#pragma unroll 1
  for (u32 s = 0; s < step.srcs; s += IN_FLIGHT) {
    u64 data[IN_FLIGHT] = {};
    if (!fetch<T>(a, c, step.first_operand + s, 1, first_bits(step.srcs - s), at, data)) return false;
#pragma unroll
    for (u32 k = 0; k < IN_FLIGHT; k++) {
      if (s + k >= step.srcs) break;
      auto in = bit_cast<Pack<T, N>>(data[k]);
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
#pragma unroll 1
  for (u32 d = 0; d < step.dsts; d++) put<T>(ports()[step.first_operand + step.srcs + d], at, bit_cast<u64>(out));
  return true;
}

// copy_unit takes 8 bytes through the first copies of a wave, which may differ in length.
template <class T> INLINE bool copy_unit(const Args& a, const Channel& c, const Step& step, u32 at) {
  u64 data[IN_FLIGHT] = {};
  u32 wanted = 0;
#pragma unroll
  for (u32 k = 0; k < IN_FLIGHT; k++) wanted |= (k < step.wave && at < ports()[step.first_operand + 2 * k].bytes) << k;
  if (!fetch<T>(a, c, step.first_operand, 2, wanted, at, data)) return false;
#pragma unroll 1
  for (u32 dst = step.first_operand + 1; wanted; wanted >>= 1, dst += 2) {
#pragma unroll 1
    for (u32 d = 0; wanted & 1 && d < step.dsts; d++) put<T>(ports()[dst + d], at, data[0]);
#pragma unroll
    for (u32 k = 1; k < IN_FLIGHT; k++) data[k - 1] = data[k];
  }
  return true;
}

template <class Op> INLINE bool run_round(const Args& a, const Channel& c) {
#pragma unroll 1
  for (u32 s = 0; s < c.code->steps;) {
    const Step step = c.steps()[s];
    const u32 bytes = step.wave > 1 ? a.chunk_len * a.size : ports()[step.first_operand].bytes;
#pragma unroll 1
    for (u32 at = 8 * threadIdx.x; at < bytes; at += 8 * blockDim.x) {
      if (!(reduces<Op>(a, step) ? reduce_unit<Op>(a, c, step, at) : copy_unit<typename Op::T>(a, c, step, at))) return false;
    }
    s += step.wave < IN_FLIGHT ? step.wave : IN_FLIGHT;
  }
  return true;
}

template <class Op> INLINE bool run_lines(const Args& a, const Channel& c) {
  const u32 operands = c.code->operands;
#pragma unroll 1
  for (u32 round = 0; round < a.rounds; round++) {
    bool ok = true;
#pragma unroll 1
    for (u32 o = threadIdx.x; o < operands; o += blockDim.x) ok &= open_port(a, c, o, round);
    if (__syncthreads_or(!ok)) return false;
    ok = run_round<Op>(a, c);
    // Nobody has read the headers of empty messages yet.
#pragma unroll 1
    for (u32 o = threadIdx.x; o < operands; o += blockDim.x) {
      if (ok && ports()[o].bytes == 0 && ports()[o].flag && !c.operands()[o].outgoing) {
        ok = await_header(a, links(a)[c.operands()[o].link], ports()[o].flag);
      }
    }
    if (__syncthreads_or(!ok)) return false;
#pragma unroll 1
    for (u32 o = threadIdx.x; o < operands; o += blockDim.x) close_port(a, c, o, round);
  }
  return true;
}
