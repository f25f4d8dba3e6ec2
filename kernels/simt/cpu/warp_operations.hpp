// The operations that a warp's lanes perform together, once all of them have arrived.
#pragma once

#include <array>

#include "attnfuzz/simt/types.hpp"

namespace attnfuzz::simt::cpu {

/// What one lane brings. The pointers lead into its stack, which stays put while it waits.
struct Operands {
  void* result = nullptr;
  const void* first = nullptr;
  const void* second = nullptr;
  int number = 0;
};
using Lanes = std::array<Operands, kWarpSize>;

/// `result` gets the `first` of lane `number`.
void shuffle_lanes(const Lanes& lanes, int bytes);

/// `result` gets `count` fragments; `first` lists the lane's row for each.
void load_lane_matrices(const Lanes& lanes, int count, bool transposed);

/// `result`, of m by n accumulator fragments, gains the products of m in `first` and n in `second`.
void multiply_lanes(const Lanes& lanes, int m, int n, bool bf16);

}  // namespace attnfuzz::simt::cpu
