// Runs a kernel. Each block is an OS thread, and its threads are fibers that
// each run as far as they can, so a missing barrier gives a wrong result.
#include <sched.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "driver.h"
#include "emulated.h"

__thread emulated_index threadIdx, blockIdx, blockDim, gridDim;

namespace {

// Few, for speed; odd, so that work does not divide evenly among them.
constexpr unsigned kThreads = 3;

enum class Status { kRunnable, kAtBarrier, kReturned };

struct Fiber {
  Status status = Status::kRunnable;
  const char* file;  // file, line and vote belong to the barrier that it is at
  int line;
  bool vote;
  ucontext_t context;
  alignas(16) char stack[256 << 10];
};

struct Block {
  Kernel kernel;
  const void* args;
  std::vector<unsigned char> shared;
  bool any_vote;
  ucontext_t scheduler;
  Fiber fibers[kThreads];
};

__thread Block* block;

Fiber& this_fiber() { return block->fibers[threadIdx.x]; }

void suspend() { swapcontext(&this_fiber().context, &block->scheduler); }

void fiber_main() {
  block->kernel(block->args);
  this_fiber().status = Status::kReturned;
}

void start(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack;
  fiber.context.uc_stack.ss_size = sizeof fiber.stack;
  fiber.context.uc_link = &block->scheduler;
  makecontext(&fiber.context, fiber_main, 0);
}

// Gives each runnable fiber a turn, and reports whether one of them is spinning.
bool run_round(bool reversed) {
  bool spinning = false;
  for (unsigned i = 0; i < kThreads; i++) {
    threadIdx.x = reversed ? kThreads - 1 - i : i;
    Fiber& fiber = this_fiber();
    if (fiber.status == Status::kRunnable) swapcontext(&block->scheduler, &fiber.context);
    spinning |= fiber.status == Status::kRunnable;
  }
  return spinning;
}

[[noreturn]] void abort_diverged() {
  fprintf(stderr, "GPU emulator: not all threads of block %u reach the same barrier\n", blockIdx.x);
  for (unsigned i = 0; i < kThreads; i++) {
    const Fiber& fiber = block->fibers[i];
    if (fiber.status == Status::kReturned) {
      fprintf(stderr, "  thread %u has returned\n", i);
    } else {
      fprintf(stderr, "  thread %u waits at %s:%d\n", i, fiber.file, fiber.line);
    }
  }
  abort();
}

// Lets the fibers past their barrier. Returns false if all have returned instead.
bool pass_barrier() {
  const Fiber& first = block->fibers[0];
  for (const Fiber& fiber : block->fibers) {
    if (fiber.status != first.status) abort_diverged();
    if (fiber.status == Status::kAtBarrier && (fiber.line != first.line || strcmp(fiber.file, first.file))) abort_diverged();
  }
  if (first.status == Status::kReturned) return false;
  block->any_vote = false;
  for (Fiber& fiber : block->fibers) {
    block->any_vote |= fiber.vote;
    fiber.status = Status::kRunnable;
  }
  return true;
}

void run_block(Kernel kernel, const void* args, unsigned index, unsigned blocks, size_t shared_bytes, bool reversed) {
  Block self;
  self.kernel = kernel;
  self.args = args;
  self.shared.assign(shared_bytes, kJunk);
  block = &self;
  blockIdx.x = index;
  blockDim.x = kThreads;
  gridDim.x = blocks;
  for (Fiber& fiber : self.fibers) start(fiber);

  // A spin loop may have a barrier in it, so only a stretch between barriers
  // without any pause counts as progress.
  unsigned spins = 0;
  do {
    unsigned before = spins;
    while (run_round(reversed)) back_off(spins);
    if (spins == before) spins = 0;
    reversed = !reversed;
  } while (pass_barrier());
  block = nullptr;
}

}  // namespace

void back_off(unsigned& spins) {
  constexpr unsigned kYields = 32, kLongestSleepMicros = 500;
  if (++spins <= kYields) {
    sched_yield();
  } else {
    usleep(std::min(spins - kYields, kLongestSleepMicros));
  }
}

// The order of the fibers alternates from barrier to barrier, from block to
// block and from one launch on a stream to the next.
void run_grid(Kernel kernel, const void* args, unsigned blocks, size_t shared_bytes) {
  static __thread unsigned launches;
  unsigned launch = launches++;
  auto run = [=](unsigned index) { run_block(kernel, args, index, blocks, shared_bytes, (launch + index) % 2); };
  std::vector<std::thread> others;
  for (unsigned index = 1; index < blocks; index++) others.emplace_back(run, index);
  run(0);
  for (std::thread& other : others) other.join();
}

int __syncthreads_or(int predicate, const char* file, int line) {
  Fiber& fiber = this_fiber();
  fiber.status = Status::kAtBarrier;
  fiber.file = file;
  fiber.line = line;
  fiber.vote = predicate != 0;
  suspend();
  return block->any_vote;
}

void* emulated_shared() { return block->shared.data(); }

void emulated_pause() { suspend(); }
