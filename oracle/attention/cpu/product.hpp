// The matrix products and exponentials in which the CPU oracle spends most of its time.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "support/simd.hpp"

namespace attnfuzz::oracle {

/// The right-hand matrix is stored in panels of this many columns.
inline constexpr std::int64_t kPanel = 8;

constexpr std::int64_t whole_panels(std::int64_t columns) { return (columns + kPanel - 1) / kPanel * kPanel; }

/// Two row-major matrices of one shape: values, and "sizes", the magnitudes or errors that the bound uses.
struct MatrixPair {
  double* values = nullptr;
  double* sizes = nullptr;
  std::int64_t stride = 0;
};

/// Element (k, c) lies at c / kPanel * panel_stride + k * depth_stride + c % kPanel.
struct Panels {
  const float* data = nullptr;
  std::int64_t panel_stride = 0;
  std::int64_t depth_stride = 0;
  bool tame = false;  ///< Set only if is_tame() holds for the elements.
};

/// Whether every magnitude is zero or from 2^-40 to 2^40, far from fp32's underflow and overflow.
inline bool is_tame(std::span<const float> numbers) {
  std::uint32_t most = 0;
  std::uint32_t below_least = ~0U;  // Zero wraps around to this.
  for (const float number : numbers) {
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(number) & 0x7fffffffU;
    most = std::max(most, bits);
    below_least = std::min(below_least, bits - 1);
  }
  return below_least >= std::bit_cast<std::uint32_t>(0x1p-40F) - 1 &&
         most <= std::bit_cast<std::uint32_t>(0x1p40F);
}

struct Product {
  MatrixPair left;    ///< [rows, depth]
  Panels right;       ///< [depth, columns]
  MatrixPair result;  ///< [rows, columns]
  std::int64_t rows = 0;
  std::int64_t depth = 0;    ///< At least 1.
  std::int64_t columns = 0;  ///< A multiple of kPanel.
  bool adds = false;         ///< The product is added to the result.
};

/// Sizes that are summed in fp32 exceed the true ones by at most this relative amount.
inline constexpr double kNarrowExcess = 0x1p-15;

/// result.values = left.values · right and result.sizes = left.sizes · |right|. No size may be negative. In a
/// large product of tame numbers the sizes are summed in fp32, and rounded up.
void multiply(const Product& product, Simd simd = widest_simd());

/// powers[i] = e^(x[i] - shift) within 2 ulp, or 0 below kLowestExponent. No exponent may be above 0.
void exponentiate(const double* x, double shift, std::span<double> powers, Simd simd = widest_simd());

}  // namespace attnfuzz::oracle
