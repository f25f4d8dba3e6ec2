// Keeps cases of gigabytes from exhausting the machine's memory.
#pragma once

#include <mutex>

#include "harness/worker/protocol.hpp"
#include "problem/case.hpp"

namespace attnfuzz {

/// If the case is huge, this waits until no other worker of the program is running a huge one.
class HugeTurn {
 public:
  explicit HugeTurn(const Case& c);

  /// Whether the host has enough memory for the case. So must the GPU, if `gpu` describes one.
  bool fits(const GpuInfo& gpu) const;
  /// A worker keeps its largest buffers for later cases, so it should be replaced after such a case.
  bool leaves_much_behind() const;

 private:
  std::int64_t bytes_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace attnfuzz
