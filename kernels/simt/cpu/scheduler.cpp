#include "scheduler.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

namespace attnfuzz::simt::cpu {
namespace {

/// A new fiber finds its scheduler through this pointer.
thread_local Scheduler* running = nullptr;

std::string text_of(runtime::Site site) {
  return std::string(site.file_name()) + ":" + std::to_string(site.line());
}

}  // namespace

void Scheduler::reserve(int threads) {
  idle_.reserve(threads);
  while (std::ssize(fibers_) < threads) {
    idle_.push_back(&fibers_.emplace_back([](Fiber& self) { running->run_threads(self); }, fibers_.size()));
  }
}

void Scheduler::run_block(const Dim3& index, int threads, std::uint64_t seed, void (*kernel)(const void*),
                          const void* closure) {
  running = this;
  kernel_ = kernel;
  closure_ = closure;
  block_ = index;
  threads_ = threads;
  warps_ = (threads + kWarpSize - 1) / kWarpSize;
  random_ = seed;
  std::iota(warp_order_, warp_order_ + warps_, 0);
  start_round();
  turn_ = -1;
  advance();
  host_.switch_to(fiber_for_thread());
}

void Scheduler::run_threads(Fiber& self) {
  for (;;) {
    kernel_(closure_);
    fiber_of_[thread_] = nullptr;
    idle_.push_back(&self);
    advance();
    // A thread that has not started yet reuses this fiber, so threads that never wait need no switch.
    Fiber& next = thread_ == kNoThread ? host_ : fiber_for_thread();
    if (&next != &self) self.switch_to(next);
  }
}

void Scheduler::suspend_warp() {
  Fiber& self = *fiber_of_[thread_];
  advance();
  Fiber& next = fiber_for_thread();
  if (&next != &self) self.switch_to(next);
}

void Scheduler::start_round() {
  for (int i = warps_ - 1; i > 0; --i) {
    random_ = scramble(random_);
    std::swap(warp_order_[i], warp_order_[random_ % (i + 1)]);
  }
  random_ = scramble(random_);
  lanes_descend_ = random_ % 2 != 0;
}

bool Scheduler::next_warp() {
  if (warp_meeting_.arrived != 0) {
    fail("deadlock: only " + std::to_string(warp_meeting_.arrived) +
         " of 32 lanes reach the warp operation at " + text_of(warp_meeting_.site));
  }
  if (++turn_ == warps_) {
    if (block_meeting_.arrived == 0) return false;
    if (block_meeting_.arrived != threads_) {
      fail("divergent barrier: only " + std::to_string(block_meeting_.arrived) + " of " +
           std::to_string(threads_) + " threads reach " + text_of(block_meeting_.site));
    }
    block_meeting_.arrived = 0;
    start_round();
    turn_ = 0;
  }
  first_of_warp_ = warp_order_[turn_] * kWarpSize;
  const int lanes = std::min(kWarpSize, threads_ - first_of_warp_);
  ready_lanes_ = ~0U >> (kWarpSize - lanes);
  return true;
}

void Scheduler::fail_divergent(const char* fault, Site here, Site there) const {
  fail(std::string(fault) + ": this thread is at " + text_of(here) + " while others wait at " +
       text_of(there));
}

void Scheduler::fail(const std::string& message) const {
  const std::string block =
      std::to_string(block_.x) + ", " + std::to_string(block_.y) + ", " + std::to_string(block_.z);
  std::fprintf(stderr, "simt: %s (block %s, thread %d)\n", message.c_str(), block.c_str(), thread_);
  std::abort();
}

}  // namespace attnfuzz::simt::cpu
