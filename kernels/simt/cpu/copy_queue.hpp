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
  void clear() {
    copies_.clear();
    open_group_ = 0;
  }

  void start(void* target, std::uint64_t low, std::uint64_t high) {
    std::memset(target, kPoison, 16);
    copies_.push_back({target, open_group_, {low, high}});
  }

  void commit() { ++open_group_; }

  void wait(int pending_groups) {
    auto copy = copies_.begin();
    for (; copy != copies_.end() && copy->group < open_group_ - pending_groups; ++copy) {
      std::memcpy(copy->target, copy->bytes, sizeof copy->bytes);
    }
    copies_.erase(copies_.begin(), copy);
  }

 private:
  struct Copy {
    void* target;
    std::int64_t group;
    std::uint64_t bytes[2];
  };

  std::vector<Copy> copies_;
  std::int64_t open_group_ = 0;
};

}  // namespace attnfuzz::simt::cpu
