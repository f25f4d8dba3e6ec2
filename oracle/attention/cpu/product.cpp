#include "oracle/attention/cpu/product.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "oracle/attention/cpu/exponential.hpp"

namespace attnfuzz::oracle {
namespace {

/// The right-hand matrix is processed in blocks of this shape, first for the values and then for the sizes.
constexpr std::int64_t kDepthStep = 128;
constexpr std::int64_t kColumnStep = 128;

/// Sizes are summed in fp32 only for this range of rows, and at least this many right-hand elements.
constexpr std::int64_t kMostNarrowRows = 48;
constexpr std::int64_t kLeastNarrowRows = 12;
constexpr std::int64_t kLeastNarrowRight = 4096;

/// This factor makes an fp32 sum an upper bound. A term is rounded as a factor, as a product and in each sum.
constexpr double kRoundedUp = 1 + (kDepthStep + 3) * 0x1p-24;
static_assert(kRoundedUp * kRoundedUp < 1 + kNarrowExcess);

/// One block of the right-hand matrix, and the part of the result that it contributes to.
struct Part {
  Panels right;
  const float* next_right;  ///< The next block, which is prefetched.
  bool of_magnitudes;
  double* result;
  std::int64_t result_stride;
  bool adds;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
};

template <class T, std::int64_t kLanes>
struct Vectors {
  using Type [[gnu::vector_size(kLanes * sizeof(T))]] = T;
};

/// Converts lane by lane, because GCC 12 compiles __builtin_convertvector to several instructions.
template <class From, class Vector, std::size_t... kLanes>
[[gnu::always_inline]] inline void convert(const From* from, Vector& to, std::index_sequence<kLanes...>) {
  to = Vector{from[kLanes]...};
}

/// Multiplies the rows from `row` on, in register tiles of kRows rows, and then the rest in smaller tiles.
template <class T, std::int64_t kBytes, std::int64_t kRows, std::int64_t kColumns>
[[gnu::always_inline]] inline void multiply_rows(const Part p, const T* left, std::int64_t stride,
                                                 const T* strip, std::int64_t row, std::int64_t column) {
  using Vector = typename Vectors<T, kBytes / sizeof(T)>::Type;
  using Doubles = typename Vectors<double, kBytes / 8>::Type;
  constexpr std::int64_t kVectors = kColumns * sizeof(T) / kBytes;
  const std::int64_t columns = std::min(kColumns, p.columns - column);
  const std::int64_t pace = kRows * columns / p.rows;
  for (; row + kRows <= p.rows; row += kRows) {
    const T* own = left + row * stride;
    const float* next = p.next_right + (column + row / kRows * pace) * p.depth;
    double* result = p.result + row * p.result_stride + column;
    for (std::int64_t r = 0; r < kRows; ++r) {
      for (std::int64_t c = 0; c < columns; c += kPanel) __builtin_prefetch(result + r * p.result_stride + c);
    }
    Vector sums[kRows][kVectors] = {};
    for (std::int64_t k = 0; k < p.depth; ++k) {
      if (std::is_same_v<T, double>) __builtin_prefetch(next + k * pace, 0, 2);
      const auto* right = reinterpret_cast<const Vector*>(strip + k * kColumns);
#pragma GCC unroll 24
      for (std::int64_t n = 0; n < kRows * kVectors; ++n)
        sums[n / kVectors][n % kVectors] += own[n / kVectors * stride + k] * right[n % kVectors];
    }
    alignas(64) T tile[kRows][kColumns];
#pragma GCC unroll 24
    for (std::int64_t n = 0; n < kRows * kVectors; ++n)
      reinterpret_cast<Vector*>(tile)[n] = sums[n / kVectors][n % kVectors];
#pragma GCC unroll 1
    for (std::int64_t r = 0; r < kRows; ++r, result += p.result_stride) {
      for (std::int64_t c = 0; c < columns; c += kBytes / 8) {
        Doubles sum;
        convert(&tile[r][c], sum, std::make_index_sequence<kBytes / 8>{});
        if (std::is_same_v<T, float>) sum *= kRoundedUp;
        Doubles before = {};
        if (p.adds) std::memcpy(&before, result + c, sizeof before);
        sum += before;
        std::memcpy(result + c, &sum, sizeof sum);
      }
    }
  }
  if constexpr (kRows > 1)
    multiply_rows<T, kBytes, (kRows > 4 ? 4 : kRows / 2), kColumns>(p, left, stride, strip, row, column);
}

/// Multiplies the columns from `column` on. Each strip is converted once, and stays in L1 for all the rows.
template <class T, std::int64_t kBytes, std::int64_t kRows, std::int64_t kColumns>
[[gnu::always_inline]] inline void multiply_strips(const Part& p, const T* left, std::int64_t stride,
                                                   std::int64_t column = 0) {
  constexpr std::int64_t kNarrowest = 64 / sizeof(T);
  constexpr std::int64_t kLanes = std::min<std::int64_t>(kPanel, kBytes / sizeof(T));
  using Word = std::conditional_t<std::is_same_v<T, float>, std::int32_t, std::int64_t>;
  using Vector = typename Vectors<T, kLanes>::Type;
  using Words = typename Vectors<Word, kLanes>::Type;
  const Word kept = p.of_magnitudes ? std::numeric_limits<Word>::max() : -1;
  const Panels right = p.right;
  const std::int64_t depth = p.depth;
  alignas(64) T strip[kDepthStep * kColumns];
  for (; column + (kColumns > kNarrowest ? kColumns : 1) <= p.columns; column += kColumns) {
    // If the strip reaches past the last panel, that panel is read again in place of the missing ones.
    const float* panels[kColumns / kPanel];
    for (std::int64_t n = 0; n < kColumns / kPanel; ++n)
      panels[n] = right.data + std::min(column / kPanel + n, p.columns / kPanel - 1) * right.panel_stride;
    for (std::int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (std::int64_t c = 0; c < kColumns; c += kLanes) {
        Vector numbers;
        convert(panels[c / kPanel] + k * right.depth_stride + c % kPanel, numbers,
                std::make_index_sequence<kLanes>{});
        *reinterpret_cast<Vector*>(strip + k * kColumns + c) =
            reinterpret_cast<Vector>(reinterpret_cast<Words>(numbers) & kept);
      }
    }
    multiply_rows<T, kBytes, kRows, kColumns>(p, left, stride, strip, 0, column);
  }
  if constexpr (kColumns > kNarrowest) multiply_strips<T, kBytes, kRows, kNarrowest>(p, left, stride, column);
}

/// Converts a block of sizes to fp32, and returns whether their products with tame numbers will be normal.
[[gnu::always_inline]] inline bool narrow(const Product& p, std::int64_t begin, std::int64_t depth,
                                          float* __restrict narrowed) {
  std::int64_t wild = 0;
  for (std::int64_t r = 0; r < p.rows; ++r) {
    for (std::int64_t k = 0; k < depth; ++k) {
      const double size = p.left.sizes[r * p.left.stride + begin + k];
      wild |= (size != 0 ? 1 : 0) & ((size >= 0x1p-80 ? 0 : 1) | (size <= 0x1p60 ? 0 : 1));
      narrowed[r * kDepthStep + k] = static_cast<float>(size);
    }
  }
  return wild == 0;
}

Part part_of(const Product& p, std::int64_t begin, std::int64_t first, bool sizes) {
  const auto at = [&](std::int64_t k, std::int64_t c) {
    return p.right.data + c / kPanel * p.right.panel_stride + k * p.right.depth_stride;
  };
  const float* next = first + 2 * kColumnStep <= p.columns ? at(begin, first + kColumnStep)
                      : begin + 2 * kDepthStep <= p.depth  ? at(begin + kDepthStep, 0)
                                                           : at(begin, first);
  return {.right = {at(begin, first), p.right.panel_stride, p.right.depth_stride},
          .next_right = next,
          .of_magnitudes = sizes,
          .result = (sizes ? p.result.sizes : p.result.values) + first,
          .result_stride = p.result.stride,
          .adds = p.adds || begin > 0,
          .rows = p.rows,
          .depth = std::min(kDepthStep, p.depth - begin),
          .columns = std::min(kColumnStep, p.columns - first)};
}

template <std::int64_t kBytes, std::int64_t kRows, std::int64_t kVectors>
[[gnu::always_inline]] inline void multiply_with(const Product& p) {
  const bool may_narrow = p.right.tame && p.rows >= kLeastNarrowRows && p.rows <= kMostNarrowRows &&
                          p.depth * p.columns >= kLeastNarrowRight;
  std::array<float, kMostNarrowRows * kDepthStep> narrowed;
  for (std::int64_t begin = 0; begin < p.depth; begin += kDepthStep) {
    const bool is_narrow =
        may_narrow && narrow(p, begin, std::min(kDepthStep, p.depth - begin), narrowed.data());
    const int in_fp64 = is_narrow ? 1 : 2;
    for (std::int64_t first = 0; first < p.columns; first += kColumnStep) {
#pragma GCC unroll 1
      for (int sizes = 0; sizes < in_fp64; ++sizes) {
        multiply_strips<double, kBytes, kRows, kVectors * kBytes / 8>(
            part_of(p, begin, first, sizes == 1), (sizes == 1 ? p.left.sizes : p.left.values) + begin,
            p.left.stride);
      }
      if (is_narrow) {
        multiply_strips<float, kBytes, kRows, kVectors * kBytes / 4>(part_of(p, begin, first, true),
                                                                     narrowed.data(), kDepthStep);
      }
    }
  }
}

[[gnu::always_inline]] inline void exponentiate_with(const double* x, double shift,
                                                     std::span<double> powers) {
  for (std::size_t i = 0; i < powers.size(); ++i) powers[i] = exponential(x[i] - shift);
}

#if defined(__x86_64__)
[[gnu::target("avx512f")]] void multiply_avx512(const Product& p) { multiply_with<64, 6, 4>(p); }
[[gnu::target("avx2,fma")]] void multiply_avx2(const Product& p) { multiply_with<32, 6, 2>(p); }
#endif

}  // namespace

void multiply(const Product& product, [[maybe_unused]] Simd simd) {
#if defined(__x86_64__)
  if (simd == Simd::avx512) return multiply_avx512(product);
  if (simd == Simd::avx2) return multiply_avx2(product);
#endif
  multiply_with<16, 2, 4>(product);
}

void exponentiate(const double* x, double shift, std::span<double> powers, Simd simd) {
  vectorised([&] { exponentiate_with(x, shift, powers); }, simd);
}

}  // namespace attnfuzz::oracle
