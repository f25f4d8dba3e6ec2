#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "shared_memory.hpp"

namespace attnfuzz::simt::cpu {

/// One thread's asynchronous copies. A real one may land at any time between its start and the wait, so the
/// target holds poison for all of that time: neither the old bytes nor the new can be relied on.
class CopyQueue {
 public:
  /// Groups count only against each other, so their numbers need not start again.
  void clear() { end_ = slots_.data(); }

  void start(void* target, std::uint64_t low, std::uint64_t high) {
    if (end_ == slots_.data() + slots_.size()) return grow_and_start(target, low, high);
    put(target, low, high);
  }

  void commit() { ++open_group_; }

  void wait(int pending_groups) {
    const std::int64_t first_pending = open_group_ - pending_groups;
    const Copy* const end = end_;
    Copy* kept = slots_.data();
    const Copy* copy = kept;
    for (; copy != end && copy->group < first_pending; ++copy) {
      std::memcpy(copy->target, copy->bytes, sizeof copy->bytes);
    }
    while (copy != end) *kept++ = *copy++;
    end_ = kept;
  }

 private:
  struct Copy {
    std::uint64_t bytes[2];
    void* target;
    std::int64_t group;
  };

  void put(void* target, std::uint64_t low, std::uint64_t high) {
    *end_++ = {{low, high}, target, open_group_};
    std::memset(target, kPoison, 16);
  }

  /// Apart, so that the usual path saves no registers.
  [[gnu::noinline, gnu::cold]] void grow_and_start(void* target, std::uint64_t low, std::uint64_t high) {
    const std::size_t count = slots_.size();
    slots_.resize(count + count / 2 + 4);
    end_ = slots_.data() + count;
    put(target, low, high);
  }

  std::vector<Copy> slots_;
  Copy* end_ = nullptr;  ///< Of the slots in use.
  std::int64_t open_group_ = 0;
};

}  // namespace attnfuzz::simt::cpu
