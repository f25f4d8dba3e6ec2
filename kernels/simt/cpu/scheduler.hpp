#pragma once

#include <bit>
#include <deque>
#include <string>
#include <vector>

#include "attnfuzz/simt/cpu_runtime.hpp"
#include "fiber.hpp"

namespace attnfuzz::simt::cpu {

inline constexpr int kMaxThreads = 1024;

/// Runs the threads of one block. Each warp runs alone until a block barrier, and each lane until a warp
/// operation. Threads thus drift as far apart as they may, which exposes a missing barrier in some order.
class Scheduler {
 public:
  using Site = runtime::Site;

  /// Makes the fibers that blocks of this many threads may need. Throws std::bad_alloc.
  void reserve(int threads);

  void run_block(const Dim3& index, int threads, std::uint64_t seed, void (*kernel)(const void*),
                 const void* closure);

  int thread() const { return thread_; }
  unsigned lane() const { return static_cast<unsigned>(thread_) % kWarpSize; }
  const Dim3& block() const { return block_; }

  [[gnu::always_inline]] void meet_block(Site site) {
    arrive(block_meeting_, site, "divergent barrier");
    suspend();
  }

  /// The last lane to arrive calls `operation`, before any lane goes on.
  template <class Operation>
  [[gnu::always_inline]] void meet_warp(Site site, Operation operation) {
    arrive(warp_meeting_, site, "divergent warp operation");
    if (warp_meeting_.arrived < kWarpSize) return suspend();
    warp_meeting_.arrived = 0;
    ready_lanes_ = ~(1U << lane());
    operation();
  }

  /// Reports a fault of the running kernel on stderr, and aborts.
  [[noreturn]] void fail(const std::string& message) const;

 private:
  static constexpr int kNoThread = -1;

  struct Meeting {
    int arrived = 0;
    Site site;
  };

  [[gnu::always_inline]] void arrive(Meeting& meeting, Site site, const char* fault) {
    if (meeting.arrived++ == 0) meeting.site = site;
    // A source_location is one pointer, and the lanes nearly always pass the same one, so compare that first.
    if (std::bit_cast<const void*>(site) == std::bit_cast<const void*>(meeting.site)) [[likely]]
      return;
    if (site.line() != meeting.site.line() || site.column() != meeting.site.column()) {
      fail_divergent(fault, site, meeting.site);
    }
  }

  /// Both exits are tail calls, so a primitive that ends by calling this needs no stack frame.
  [[gnu::always_inline]] void suspend() {
    if (ready_lanes_ == 0) return suspend_warp();
    Fiber& self = *fiber_of_[thread_];
    take_ready_lane();
    self.switch_to(fiber_for_thread());
  }

  void take_ready_lane() {
    const int next = lanes_descend_ ? 31 - __builtin_clz(ready_lanes_) : __builtin_ctz(ready_lanes_);
    ready_lanes_ ^= 1U << next;
    thread_ = first_of_warp_ + next;
  }

  /// Picks the next thread to run.
  void advance() {
    if (ready_lanes_ != 0 || next_warp()) return take_ready_lane();
    thread_ = kNoThread;
  }

  Fiber& fiber_for_thread() {
    Fiber*& fiber = fiber_of_[thread_];
    if (fiber == nullptr) {
      fiber = idle_.back();
      idle_.pop_back();
    }
    return *fiber;
  }

  [[gnu::noinline]] void suspend_warp();
  bool next_warp();
  void start_round();
  void run_threads(Fiber& self);
  [[noreturn]] void fail_divergent(const char* fault, Site here, Site there) const;

  Fiber host_;
  std::deque<Fiber> fibers_;
  std::vector<Fiber*> idle_;
  Fiber* fiber_of_[kMaxThreads] = {};  ///< Null unless the thread has started and not finished.

  void (*kernel_)(const void*) = nullptr;
  const void* closure_ = nullptr;
  Dim3 block_;
  int threads_ = 0;
  int warps_ = 0;
  std::uint64_t random_ = 0;

  int warp_order_[kMaxThreads / kWarpSize] = {};
  int turn_ = 0;  ///< The running warp's place in `warp_order_`.
  int first_of_warp_ = 0;
  bool lanes_descend_ = false;
  std::uint32_t ready_lanes_ = 0;
  int thread_ = kNoThread;
  Meeting block_meeting_;
  Meeting warp_meeting_;
};

/// SplitMix64's output function.
constexpr std::uint64_t scramble(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30U) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27U) * 0x94d049bb133111eb;
  return x ^ x >> 31U;
}

}  // namespace attnfuzz::simt::cpu
