// How the GPU oracle's threads find their work and pool their results.
//
// `On` supplies the device's primitives; cuda_machine.cu documents them.
#pragma once

#include "oracle/gpu/round.hpp"

#ifdef __CUDACC__
#define ORACLE_DEVICE __device__ __forceinline__
#define ORACLE_UNROLL _Pragma("unroll")
#define ORACLE_UNROLL_4 _Pragma("unroll 4")
#define ORACLE_NO_UNROLL _Pragma("unroll 1")
#else
#define ORACLE_DEVICE inline
#define ORACLE_UNROLL
#define ORACLE_UNROLL_4
#define ORACLE_NO_UNROLL
#endif

namespace attnfuzz::oracle::gpu {

template <class On>
struct Threads {
  static ORACLE_DEVICE int lane() { return On::thread() % kLanes; }
  static ORACLE_DEVICE int warp() { return On::thread() / kLanes; }

  /// Combines the values of each `lanes` neighbours, and gives all of them the result.
  template <class T, class Combine>
  static ORACLE_DEVICE T across(int lanes, T value, const Combine& combine) {
    for (int mask = 1; mask < lanes; mask *= 2) value = combine(value, On::shuffle_xor(value, mask));
    return value;
  }

  static ORACLE_DEVICE bool in_all_lanes(bool holds) {
    return across(kLanes, holds ? 1 : 0, [](int a, int b) { return std::min(a, b); }) != 0;
  }
};

/// The last of the entries whose `first` is at most `index`.
template <class Entry>
ORACLE_DEVICE std::int64_t owner(const Entry* entries, std::int64_t count, std::int64_t Entry::* first,
                                 std::int64_t index) {
  std::int64_t low = 0;
  while (count - low > 1) {
    const std::int64_t middle = (low + count) / 2;
    (entries[middle].*first <= index ? low : count) = middle;
  }
  return low;
}

/// The index among the round's widened keys of a block's first.
ORACLE_DEVICE std::int64_t first_widened(const Round& round, const RowBlock& block) {
  const KeySet& set = round.key_sets[block.key_set];
  return (set.first_panel + block.panels.begin - set.panels.begin) * kTileColumns;
}

}  // namespace attnfuzz::oracle::gpu
