// The device engine: a kernel per reduction, each of which runs any plan.
//
// Each thread block is a lane. It runs one channel of the plan on its own
// share of the chunks, and meets only the same lane of its peers. Sequence
// numbers live in device memory, so a captured launch can be replayed.
#include "lines.cuh"
#include "queue.cuh"

constexpr int THREADS = 512;

struct Channel {
  const Program* code;
  u32 lane, lanes;  // this block among those that run the channel

  INLINE const Step* steps() const { return (const Step*)(code + 1); }
  INLINE const Operand* operands() const { return (const Operand*)(steps() + code->steps); }
  INLINE const u32* partners() const { return (const u32*)(operands() + code->operands); }
};

// A range of elements within a block.
struct Chunk {
  u64 start, count;
};

INLINE Chunk clip(const Args& a, u32 block, u64 start, u64 count) {
  u64 base = block * a.block_len, left = a.count > base ? a.count - base : 0;
  u64 end = left < a.block_len ? left : a.block_len;
  return {start, start >= end ? 0 : end - start < count ? end - start : count};
}

// enter loads the lane's links and code with one round of independent loads.
// It returns false if the lane must not run.
INLINE bool enter(const Args& a, Channel& c) {
  Lane* lane = a.lanes + blockIdx.x;
  u32 busy = 0, failed = 0;
  if (threadIdx.x == blockDim.x - 1) busy = swap_word(&lane->running, 1), failed = lane->failed;
  const char* code = (const char*)a.programs + blockIdx.x % a.channels * a.program_bytes;
  // Counting down gives the code to other warps than the links.
  for (u32 at = 16 * (blockDim.x - 1 - (threadIdx.x + 32) % blockDim.x); at < a.cached_bytes; at += 16 * blockDim.x) {
    *(uint4*)(program_cache(a) + at) = *(const uint4*)(code + at);
  }
  for (u32 i = threadIdx.x; i < a.link_count; i += blockDim.x) {
    u64 src_entry = a.src_views ? a.src_views[i] : 0, dst_entry = a.dst_views ? a.dst_views[i] : 0;
    Link link = a.links[i * a.link_lanes + blockIdx.x];
    if (a.flags & EXPOSE && link.flags & MAPPED) {
      link.peer[0] = view(link, a.src, src_entry, a.flags & SRC_PEER_ACCESSIBLE);
      link.peer[1] = view(link, a.dst, dst_entry, a.flags & DST_PEER_ACCESSIBLE);
    }
    links(a)[i] = link;
  }
  c = {(const Program*)(a.cached_bytes ? program_cache(a) : code), blockIdx.x / a.channels, gridDim.x / a.channels};
  if (busy || failed) report(a.status, busy ? OVERLAP : ABORTED, 0);
  return !__syncthreads_or(busy || failed);
}

// exchange tells each mapped partner something, and only then awaits each: a
// thread may serve several. Every thread learns whether all answered.
template <void tell(const Args&, Link&), bool await(const Args&, Link&)>
INLINE bool exchange(const Args& a, const Channel& c) {
  bool ok = true;
#pragma unroll
  for (int awaiting = 0; awaiting < 2; awaiting++) {
    for (u32 i = threadIdx.x; i < c.code->partners; i += blockDim.x) {
      Link& link = links(a)[c.partners()[i]];
      if (link.flags & MAPPED) awaiting ? void(ok &= await(a, link)) : tell(a, link);
    }
  }
  return !__syncthreads_or(!ok);
}

// bind finds an operand's memory, waiting for a message or a slot if need be.
INLINE bool bind(const Args& a, const Step& step, const Operand& operand, u32 index, Chunk chunk, bool counts) {
  Port& port = ports()[index];
  Signal& signal = signals(a)[index];
  signal.at = nullptr;
  u64 offset = (operand.block * a.block_len + chunk.start) * a.size;
  if (operand.link < 0) {
    port = {(operand.buffer == INPUT ? a.src : a.dst) + offset, 0};
    return true;
  }
  Link& link = links(a)[operand.link];
  bool source = index < step.srcs;
  u64 bytes = chunk.count * ((source ? index < step.wide : step.partial) ? a.wide_size : a.size);
  if (counts) (source ? link.n.read : link.n.written) += bytes;
  if (operand.buffer != NO_BUFFER && link.peer[operand.buffer - INPUT]) {
    port = {(char*)link.peer[operand.buffer - INPUT] + offset, 0};
    return true;
  }
  return source ? begin_receive(a, link, port, signal) : begin_send(a, link, bytes, port, signal);
}

// move does a step's work. When merged, the channel's lanes share the chunk.
template <class Op, bool IN_LINES> INLINE bool move(const Args& a, const Channel& c, const Step& step, u64 count, bool merged) {
  if constexpr (IN_LINES) {
    Lines pass = {a.status, (u32)count * a.size, step.srcs, step.dsts, step.wide, step.partial};
    bool ok = step.kind == REDUCE ? run_lines<4>(pass, Op(a)) : run_lines<1>(pass, IntSum<u64>(a));
    return ok || report(a.status, ABORTED, 0);
  } else {
    using Same = IntSum<typename Op::T>;
    u32 worker = (merged ? c.lane * blockDim.x : 0) + threadIdx.x, workers = (merged ? c.lanes : 1) * blockDim.x;
    if (step.kind == REDUCE) {
      Bulk{count, worker, workers, step.srcs, step.dsts, step.wide, step.partial}.run(Op(a));
    } else {
      Bulk{count, worker, workers, 1, step.dsts, 0, 0}.run<Same, true>(Same(a));
    }
    return true;
  }
}

template <class Op, bool IN_LINES>
INLINE bool run_step(const Args& a, const Channel& c, const Step& step, Chunk chunk, bool merged) {
  const Operand* operands = c.operands() + step.first_operand;
  u32 total = step.srcs + step.dsts;
  bool ok = true;
  for (u32 o = threadIdx.x; o < total; o += blockDim.x) ok &= bind(a, step, operands[o], o, chunk, !merged || c.lane == 0);
  if (__syncthreads_or(!ok)) return false;
  if (__syncthreads_or(!move<Op, IN_LINES>(a, c, step, chunk.count, merged))) return false;
  // The barrier puts the whole block's accesses before these stores. Credit
  // needs no release: every load of the slot has returned its value.
  for (u32 o = threadIdx.x; o < total; o += blockDim.x) {
    const Signal& signal = signals(a)[o];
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

// all_exposed says that no message is left to send, so chunks serve no purpose.
INLINE bool all_exposed(const Args& a, const Channel& c) {
  bool all = c.code->mergeable;
  for (u32 i = 0; all && i < c.code->partners; i++) {
    const Link& link = links(a)[c.partners()[i]];
    all = link.lent == (1 << INPUT | 1 << OUTPUT) && link.peer[0] && link.peer[1];
  }
  return all;
}

// run_steps runs iterations first_round onwards, or just one step of one.
template <class Op, bool IN_LINES> INLINE bool run_steps(const Args& a, const Channel& c, bool merged) {
  bool single = a.only_step != 0;
  u64 rounds = merged ? 1 : a.rounds, end = single ? a.first_round + 1 : rounds + (merged ? 0 : c.code->max_lag);
  u64 chunk_len = merged ? a.block_len : a.chunk_len;
  for (u64 round = a.first_round; round < end; round++) {
    for (u32 s = single ? a.only_step - 1 : 0; s < (single ? a.only_step : c.code->steps); s++) {
      const Step& step = c.steps()[s];
      u64 index = merged ? 0 : round - step.lag;
      if (index >= rounds || skipped(a, c, step)) continue;
      Chunk chunk = clip(a, step.block, merged ? 0 : (index * c.lanes + c.lane) * chunk_len, chunk_len);
      if (chunk.count && !run_step<Op, IN_LINES>(a, c, step, chunk, merged)) return false;
    }
  }
  return true;
}

template <class Op, bool IN_LINES> INLINE bool run_channel(const Args& a, const Channel& c) {
  bool expose = !IN_LINES && a.flags & EXPOSE;
  bool ok = !expose || exchange<offer, take_offer>(a, c);
  ok = ok && run_steps<Op, IN_LINES>(a, c, expose && all_exposed(a, c));
  ok = ok && (!expose || exchange<give_back, get_back>(a, c));
  if (!ok && expose) exchange<withdraw, reclaim>(a, c);
  return ok;
}

template <class Op, bool IN_LINES> INLINE void run(const Args& a) {
  Channel c;
  bool entered = enter(a, c), ok = entered && run_channel<Op, IN_LINES>(a, c);
  for (u32 i = threadIdx.x; ok && i < a.link_count; i += blockDim.x) {
    a.links[i * a.link_lanes + blockIdx.x].n = links(a)[i].n;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (!ok) a.lanes[blockIdx.x].failed = 1;
  a.lanes[blockIdx.x].running = 0;
  if (a.flags & COUNTED && increment(a.finished) + 1 == a.finished_target && a.flags & NOTIFY) {
    store_release(&a.status->done, a.finished_target);
  }
}

#ifndef GOCCL_EMULATED
#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const __grid_constant__ Args a) { run<__VA_ARGS__>(a); }
#else
#define KERNEL(name, ...) \
  extern "C" void name(const void* args) { run<__VA_ARGS__>(*(const Args*)args); }
#endif

// KernelName in kernels.go gives these names.
#define KERNELS(name, Op) KERNEL(bulk_##name, Op, false) KERNEL(lines_##name, Op, true)
#define INTEGER(bits)                       \
  KERNELS(sum_int##bits, IntSum<u##bits>)   \
  KERNELS(prod_int##bits, IntProd<u##bits>) \
  KERNELS(avg_int##bits, IntAvg<u##bits>)   \
  KERNELS(extreme_int##bits, IntExtreme<u##bits>)
#define FLOAT(name, Format) KERNELS(sum_##name, FloatSum<Format>) KERNELS(prod_##name, FloatProd<Format>)

INTEGER(8) INTEGER(16) INTEGER(32) INTEGER(64)
FLOAT(float16, Half) FLOAT(bfloat16, Brain) FLOAT(float32, Single) FLOAT(float64, Double)
KERNELS(extreme_float16, FloatExtreme<u16>)
KERNELS(extreme_float32, FloatExtreme<u32>)
KERNELS(extreme_float64, FloatExtreme<u64>)
