#include "oracle/product.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numbers>
#include <utility>

namespace attnfuzz::oracle {
namespace {

/// So much of the right-hand matrix is taken at a time that it stays in cache while all rows pass over it.
constexpr std::int64_t kDepthStep = 128;
constexpr std::int64_t kColumnStep = 128;

template <std::int64_t kWidth>
struct Vectors {
  using Doubles [[gnu::vector_size(kWidth * sizeof(double))]] = double;
  using Bits [[gnu::vector_size(kWidth * sizeof(double))]] = std::int64_t;
};

/// Written lane by lane, since GCC 12 makes several instructions of __builtin_convertvector.
template <class Doubles, std::size_t... kLanes>
[[gnu::always_inline]] inline void widen(const float* narrow, Doubles& wide, std::index_sequence<kLanes...>) {
  wide = Doubles{narrow[kLanes]...};
}

/// Adds depths [begin, end) to kRows rows of kPanels panels of the values or the sizes, which stay in
/// registers meanwhile.
template <std::int64_t kWidth, std::int64_t kRows, std::int64_t kPanels, bool kSizes>
[[gnu::always_inline]] inline void multiply_tile(const Product& p, std::int64_t row, std::int64_t column,
                                                 std::int64_t begin, std::int64_t end) {
  using Doubles = typename Vectors<kWidth>::Doubles;
  using Bits = typename Vectors<kWidth>::Bits;
  constexpr std::int64_t kVectors = kPanels * kPanel / kWidth;
  Doubles sums[kRows][kVectors] = {};
  const float* panel = p.right.data + column / kPanel * p.right.panel_stride;
  const double* left = (kSizes ? p.left.sizes : p.left.values) + row * p.left.stride;
  for (std::int64_t k = begin; k < end; ++k) {
    Doubles right[kVectors];
    for (std::int64_t v = 0; v < kVectors; ++v) {
      widen(
          panel + v * kWidth / kPanel * p.right.panel_stride + k * p.right.depth_stride + v * kWidth % kPanel,
          right[v], std::make_index_sequence<kWidth>{});
      if (kSizes) right[v] = reinterpret_cast<Doubles>(reinterpret_cast<Bits>(right[v]) & INT64_MAX);
    }
    for (std::int64_t r = 0; r < kRows; ++r) {
      for (std::int64_t v = 0; v < kVectors; ++v) sums[r][v] += left[r * p.left.stride + k] * right[v];
    }
  }
  double* const result = (kSizes ? p.result.sizes : p.result.values) + row * p.result.stride + column;
  const std::int64_t stride = p.result.stride;
#pragma GCC unroll 24
  for (std::int64_t n = 0; n < kRows * kVectors; ++n) {
    double* target = result + n / kVectors * stride + n % kVectors * kWidth;
    Doubles sum = {};
    if (begin > 0) std::memcpy(&sum, target, sizeof sum);
    sum += sums[n / kVectors][n % kVectors];
    std::memcpy(target, &sum, sizeof sum);
  }
}

/// Takes the rows from `row` on, kRows at a time and then the rest in smaller tiles.
template <std::int64_t kWidth, std::int64_t kRows, std::int64_t kPanels>
[[gnu::always_inline]] inline void multiply_rows(const Product& p, std::int64_t row, std::int64_t first,
                                                 std::int64_t begin) {
  const std::int64_t end = std::min(begin + kDepthStep, p.depth);
  const std::int64_t last = std::min(first + kColumnStep, p.columns);
  for (; row + kRows <= p.rows; row += kRows) {
    std::int64_t column = first;
    for (; column + kPanels * kPanel <= last; column += kPanels * kPanel) {
      multiply_tile<kWidth, kRows, kPanels, false>(p, row, column, begin, end);
      multiply_tile<kWidth, kRows, kPanels, true>(p, row, column, begin, end);
    }
    for (; kPanels > 1 && column < last; column += kPanel) {
      multiply_tile<kWidth, kRows, 1, false>(p, row, column, begin, end);
      multiply_tile<kWidth, kRows, 1, true>(p, row, column, begin, end);
    }
  }
  if constexpr (kRows > 1) multiply_rows<kWidth, (kRows > 4 ? 4 : kRows / 2), kPanels>(p, row, first, begin);
}

template <std::int64_t kWidth, std::int64_t kRows, std::int64_t kPanels = 1>
[[gnu::always_inline]] inline void multiply_with(const Product& p) {
  for (std::int64_t begin = 0; begin < p.depth; begin += kDepthStep) {
    for (std::int64_t first = 0; first < p.columns; first += kColumnStep)
      multiply_rows<kWidth, kRows, kPanels>(p, 0, first, begin);
  }
}

/// e^x = 2^n · e^r with |r| at most ln(2) / 2, and Taylor's series for e^r. It has no branch, so it
/// vectorises.
[[gnu::always_inline]] inline void exponentiate_with(const double* x, double shift,
                                                     std::span<double> powers) {
  // NOLINTNEXTLINE(modernize-use-std-numbers)
  constexpr double kLn2High = 0x1.62e42feep-1;  // Its product with n is exact.
  constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
  constexpr double kRounder = 0x1.8p52;
  constexpr auto kSeries = [] {
    std::array<double, 14> terms{1};
    double factorial = 1;
    for (std::size_t i = 1; i < terms.size(); ++i) terms[i] = 1 / (factorial *= static_cast<double>(i));
    return terms;
  }();
  for (std::size_t i = 0; i < powers.size(); ++i) {
    const bool is_zero = x[i] - shift < kLowestExponent;
    const double exponent = is_zero ? 0 : x[i] - shift;
    const double rounded = exponent * std::numbers::log2e + kRounder;
    const double n = rounded - kRounder;
    const double r = exponent - n * kLn2High - n * kLn2Low;
    double sum = kSeries.back();
#pragma GCC unroll 16
    for (int term = kSeries.size() - 2; term >= 0; --term) sum = sum * r + kSeries[term];
    const auto two_to_n = std::bit_cast<double>((std::bit_cast<std::uint64_t>(rounded) + 1023) << 52U);
    powers[i] = is_zero ? 0 : sum * two_to_n;
  }
}

#if defined(__x86_64__)
[[gnu::target("avx512f")]] void multiply_avx512(const Product& p) { multiply_with<8, 6, 4>(p); }
[[gnu::target("avx2,fma")]] void multiply_avx2(const Product& p) { multiply_with<4, 6>(p); }
#endif

}  // namespace

void multiply(const Product& product, [[maybe_unused]] Simd simd) {
#if defined(__x86_64__)
  if (simd == Simd::avx512) return multiply_avx512(product);
  if (simd == Simd::avx2) return multiply_avx2(product);
#endif
  multiply_with<2, 2>(product);
}

void exponentiate(const double* x, double shift, std::span<double> powers, Simd simd) {
  vectorised([&] { exponentiate_with(x, shift, powers); }, simd);
}

}  // namespace attnfuzz::oracle
