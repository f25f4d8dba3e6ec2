#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "shared_memory.hpp"

namespace attnfuzz::simt::cpu {

/// One thread's pending cp.async copies. On a GPU a copy may land at any time before the wait, so this fills
/// the target with poison until then, which exposes a kernel that relies on the old or the new bytes.
class CopyQueue {
 public:
  /// Group numbers are only compared with each other, so they need not be reset.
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

  /// This is kept out of line, so that the common path does not have to save registers.
  [[gnu::noinline, gnu::cold]] void grow_and_start(void* target, std::uint64_t low, std::uint64_t high) {
    const std::size_t count = slots_.size();
    slots_.resize(count + count / 2 + 4);
    end_ = slots_.data() + count;
    put(target, low, high);
  }

  std::vector<Copy> slots_;
  Copy* end_ = nullptr;  ///< The end of the slots in use.
  std::int64_t open_group_ = 0;
};

}  // namespace attnfuzz::simt::cpu
