// One warp's 32 x 32 tile of a product on the matrix units. Values are summed in fp64, and the bound's
// magnitudes in TF32. "The oracle's own error" in docs/internals/bound.md explains the limits used here.
#pragma once

#include <bit>

#include "oracle/attention/gpu/threads.hpp"

namespace attnfuzz::oracle::gpu {

/// A lane's part of kSliceDepth steps along the summed axis of one operand. Lane 4·g + t holds steps t and t
/// + 4 of four lines, where a line is a row of the left operand or a column of the right one.
template <class T>
struct alignas(16) Slice {
  T at[2][4];
};

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T at[2];
};

/// Lane 4·g + t loads lines 4·g to 4·g + 3, counted from `first`.
template <class On>
ORACLE_DEVICE Slice<float> load_slice(const float* first, int step_stride) {
  struct alignas(16) Four {
    float at[4];
  };
  const int lane = Threads<On>::lane();
  Slice<float> slice;
  ORACLE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Four four =
        *reinterpret_cast<const Four*>(first + ((lane % 4 + 4 * half) * step_stride + lane / 4 * 4));
    ORACLE_UNROLL
    for (int line = 0; line < 4; ++line) slice.at[half][line] = four.at[line];
  }
  return slice;
}

template <class From, class Function>
ORACLE_DEVICE auto mapped(const Slice<From>& slice, const Function& function) {
  Slice<decltype(function(From{}))> result;
  ORACLE_UNROLL
  for (int i = 0; i < 8; ++i) result.at[i / 4][i % 4] = function(slice.at[i / 4][i % 4]);
  return result;
}

ORACLE_DEVICE Slice<double> in_fp64(const Slice<float>& slice, bool magnitudes) {
  const std::uint32_t kept = magnitudes ? 0x7fffffffU : ~0U;
  return mapped(
      slice, [&](float x) -> double { return std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) & kept); });
}

/// Returns |x| truncated to TF32.
ORACLE_DEVICE float tf32_magnitude(float x) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(x) & 0x7fffe000U);
}

ORACLE_DEVICE Slice<float> in_tf32(const Slice<float>& slice) {
  return mapped(slice, [](float x) { return tf32_magnitude(x); });
}

/// Whether an element of Q, K or V is exact in TF32, and keeps its products within fp32's normal range.
ORACLE_DEVICE bool fits_tf32(float magnitude) {
  return magnitude == 0 ||
         (magnitude >= 0x1p-40F && magnitude <= 0x1p24F && tf32_magnitude(magnitude) == magnitude);
}

/// The factor that turns an fp32 sum of `terms` TF32 products into an upper bound on the true sum.
ORACLE_DEVICE double tf32_allowance(std::int64_t terms) {
  return 1 + static_cast<double>(2 * terms + 32) * kEpsilon;
}

/// The query row that goes on each line of the right operand, so that Tile::store can write adjacent pairs.
constexpr int row_on_line(int line) { return line % 4 * 8 + line / 4; }

/// T is the accumulator's type: double, or float for TF32 operands.
template <class On, class T>
class Tile {
 public:
  ORACLE_DEVICE void add(const Slice<T>& left, const Slice<T>& right) {
    ORACLE_UNROLL
    for (int m = 0; m < 4; m += 2) {
      ORACLE_UNROLL
      for (int n = 0; n < 4; ++n) {
        On::mma(sums_[m / 2][n], {left.at[0][m], left.at[0][m + 1], left.at[1][m], left.at[1][m + 1]},
                {right.at[0][n], right.at[1][n]});
      }
    }
  }

  /// The sum for the lane's m-th left line and its n-th right line. A lane has eight consecutive right lines.
  ORACLE_DEVICE T sum(int m, int n) const { return sums_[m / 2][n % 4][m % 2 * 2 + n / 4]; }

  /// Calls `take(m, right line within the tile, sum)` for each of the lane's sums.
  template <class Take>
  ORACLE_DEVICE void for_each_sum(const Take& take) const {
    ORACLE_UNROLL
    for (int i = 0; i < 32; ++i) take(i / 8, Threads<On>::lane() % 4 * 8 + i % 8, sum(i / 8, i % 8));
  }

  /// Stores the tile as [left line, query row], with lines numbered as in load_slice and row_on_line.
  template <int kStride>
  ORACLE_DEVICE void store(T (&cells)[kLanes][kStride]) const {
    const int lane = Threads<On>::lane();
    ORACLE_UNROLL
    for (int i = 0; i < 16; ++i) {
      *reinterpret_cast<Two<T>*>(&cells[lane / 4 * 4 + i / 4][i % 4 * 8 + lane % 4 * 2]) = {
          {sum(i / 4, i % 4), sum(i / 4, i % 4 + 4)}};
    }
  }

 private:
  T sums_[2][4][4] = {};
};

}  // namespace attnfuzz::oracle::gpu
