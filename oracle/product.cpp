#include "oracle/product.hpp"

#include <algorithm>
#include <cstring>

namespace attnfuzz::oracle {
namespace {

/// So much of the depth is taken at a time that both operands stay in cache.
constexpr std::int64_t kDepthStep = 128;

template <std::int64_t kWidth>
struct Vectors {
  using Doubles [[gnu::vector_size(kWidth * sizeof(double))]] = double;
  using Floats [[gnu::vector_size(kWidth * sizeof(float))]] = float;
};

/// Adds depths [begin, end) to kRows rows of one panel, which stay in registers meanwhile.
template <std::int64_t kWidth, std::int64_t kRows>
[[gnu::always_inline]] inline void multiply_tile(const Product& p, std::int64_t row, std::int64_t column,
                                                 std::int64_t begin, std::int64_t end) {
  using Doubles = typename Vectors<kWidth>::Doubles;
  constexpr std::int64_t kVectors = kPanel / kWidth;
  Doubles values[kRows][kVectors] = {};
  Doubles sizes[kRows][kVectors] = {};
  const float* panel = p.right.data + column / kPanel * p.right.panel_stride;
  const double* left_values = p.left.values + row * p.left.stride;
  const double* left_sizes = p.left.sizes + row * p.left.stride;
  for (std::int64_t k = begin; k < end; ++k) {
    for (std::int64_t v = 0; v < kVectors; ++v) {
      typename Vectors<kWidth>::Floats narrow;
      std::memcpy(&narrow, panel + k * p.right.depth_stride + v * kWidth, sizeof narrow);
      const Doubles right = __builtin_convertvector(narrow, Doubles);
      const Doubles size = right > -right ? right : -right;
      for (std::int64_t r = 0; r < kRows; ++r) {
        values[r][v] += left_values[r * p.left.stride + k] * right;
        sizes[r][v] += left_sizes[r * p.left.stride + k] * size;
      }
    }
  }
  const auto add_to = [begin](double* target, const Doubles& part) __attribute__((always_inline)) {
    Doubles sum = {};
    if (begin > 0) std::memcpy(&sum, target, sizeof sum);
    sum += part;
    std::memcpy(target, &sum, sizeof sum);
  };
  for (std::int64_t r = 0; r < kRows; ++r) {
    for (std::int64_t v = 0; v < kVectors; ++v) {
      const std::int64_t at = (row + r) * p.result.stride + column + v * kWidth;
      add_to(p.result.values + at, values[r][v]);
      add_to(p.result.sizes + at, sizes[r][v]);
    }
  }
}

template <std::int64_t kWidth, std::int64_t kRows>
[[gnu::always_inline]] inline void multiply_with(const Product& p) {
  for (std::int64_t begin = 0; begin < p.depth; begin += kDepthStep) {
    const std::int64_t end = std::min(begin + kDepthStep, p.depth);
    for (std::int64_t column = 0; column < p.columns; column += kPanel) {
      std::int64_t row = 0;
      for (; row + kRows <= p.rows; row += kRows) multiply_tile<kWidth, kRows>(p, row, column, begin, end);
      for (; row < p.rows; ++row) multiply_tile<kWidth, 1>(p, row, column, begin, end);
    }
  }
}

#if defined(__x86_64__)
[[gnu::target("avx512f")]] void multiply_avx512(const Product& p) { multiply_with<8, 4>(p); }
[[gnu::target("avx2,fma")]] void multiply_avx2(const Product& p) { multiply_with<4, 2>(p); }
#endif

}  // namespace

Simd widest_simd() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? Simd::avx512 : Simd::avx2;
  }
#endif
  return Simd::baseline;
}

void multiply(const Product& product, [[maybe_unused]] Simd simd) {
#if defined(__x86_64__)
  if (simd == Simd::avx512) return multiply_avx512(product);
  if (simd == Simd::avx2) return multiply_avx2(product);
#endif
  multiply_with<2, 1>(product);
}

}  // namespace attnfuzz::oracle
