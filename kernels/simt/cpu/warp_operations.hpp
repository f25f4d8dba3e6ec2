// The operations that a warp's lanes perform together, once all of them have arrived.
#pragma once

#include <array>

#include "attnfuzz/simt/types.hpp"

namespace attnfuzz::simt::cpu {

/// One lane's arguments to a warp operation. They point into its stack, which stays valid while it waits.
struct Operands {
  void* result = nullptr;
  const void* first = nullptr;
  const void* second = nullptr;
  int number = 0;
};
using Lanes = std::array<Operands, kWarpSize>;

/// Each lane's `result` receives the `first` of lane `number`.
void shuffle_lanes(const Lanes& lanes, int bytes);

/// Each lane's `result` receives `count` fragments. Its `first` lists one row address for each fragment.
void load_lane_matrices(const Lanes& lanes, int count, bool transposed);

/// Multiplies m fragments of A in `first` by n of B in `second`, and adds to the m x n fragments in `result`.
void multiply_lanes(const Lanes& lanes, int m, int n, bool bf16);

}  // namespace attnfuzz::simt::cpu
