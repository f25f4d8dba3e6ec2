// Emulates an H100's mma.m16n8k16 with 16-bit operands and an fp32 accumulator (arXiv 2512.07004).
//
// For each element, the unit aligns 16 exact products and the accumulator to the largest exponent, truncates
// each to 25 fraction bits, adds them exactly, and truncates the sum to fp32. A product's exponent is the sum
// of its operands' exponents, so its significand may reach 4.
//
// The loops over columns have no branches and a fixed width, so that the compiler vectorises them. Small
// cases fill little of a tile, so the code skips work that cannot change a bit of the result: rows of A that
// are zero, trailing zeros that all its rows share, and repeated columns.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "quads.hpp"
#include "warp_operations.hpp"

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif
#define INLINED [[gnu::always_inline]] inline

namespace attnfuzz::simt::cpu {
namespace {

constexpr int kDepth = 16;
constexpr int kSide = 16;  ///< A 16 x 16 square, which is two mma instructions, is computed at a time.
constexpr int kFractionBits = 25;
constexpr int kLowestAlignment = -133;
constexpr int kExponentOfZero = -1000;  ///< Low enough that no product with it sets the alignment.

struct Format {
  int fraction_bits;
  int bias;
};
constexpr Format kFp16{10, 15};
constexpr Format kBf16{7, 127};
constexpr Format kFp32{23, 127};

/// significand * 2^exponent. Infinities and NaNs have the exponent bias + 1.
struct Number {
  float significand;
  int exponent;
};

/// std::max returns a reference, which can keep a loop from being vectorised.
INLINED int larger(int a, int b) { return a > b ? a : b; }

INLINED float power_of_two(int exponent) { return std::bit_cast<float>(larger(exponent + 127, 0) << 23); }

INLINED Number decode(std::uint32_t magnitude, std::uint32_t sign, Format format) {
  const int field = static_cast<int>(magnitude >> format.fraction_bits);
  const int one = 1 << format.fraction_bits;
  const int digits = (static_cast<int>(magnitude) & (one - 1)) | (field != 0 ? one : 0);
  const float significand = static_cast<float>(digits) * power_of_two(-format.fraction_bits);
  return {std::bit_cast<float>(std::bit_cast<std::uint32_t>(significand) | sign << 31U),
          magnitude == 0 ? kExponentOfZero : larger(field, 1) - format.bias};
}

/// 16 by 16 elements of an operand, indexed by the summed axis and then by a line: A's row or B's column.
struct alignas(64) Operand {
  std::uint32_t pairs[kDepth / 2][kSide];  ///< Along the summed axis, as the lanes hold them.
  float significand[kDepth][kSide];
  int exponent[kDepth][kSide];
};

/// Collects four words from each lane. Those of lane 4 * g + t belong to lines g and g + 8, and to pairs t
/// and t + 4. The line varies fastest in A, and the pair varies fastest in B.
template <class QuadOf>
INLINED void gather(QuadOf quad_of, bool line_first, Operand& operand) {
  for (int t = 0; t < 4; ++t) {
    for (int half = 0; half < 2; ++half) {
      Quad quads[4];
      for (int g = 0; g < 4; ++g) quads[g] = quad_of(16 * half + 4 * g + t);
      transpose(quads);
      store_quad(operand.pairs[t], half, quads[0]);
      store_quad(operand.pairs[t], half + 2, quads[line_first ? 1 : 2]);
      store_quad(operand.pairs[t + 4], half, quads[line_first ? 2 : 1]);
      store_quad(operand.pairs[t + 4], half + 2, quads[3]);
    }
  }
}

INLINED void load_a(const Lanes& lanes, std::ptrdiff_t tile, Operand& a) {
  gather([&](int lane) { return load_quad(lanes[lane].first, tile); }, true, a);
}

/// Loads fragments `tile` and `tile + 1`. If `pair` is false, it loads the first one twice.
INLINED void load_b(const Lanes& lanes, std::ptrdiff_t tile, bool pair, Operand& b) {
  if (pair) return gather([&](int lane) { return load_quad(lanes[lane].second, tile / 2); }, false, b);
  const auto twice = [&](int lane) {
    const auto* words = static_cast<const std::uint32_t*>(lanes[lane].second) + 2 * tile;
    return Quad{words[0], words[1], words[0], words[1]};
  };
  gather(twice, false, b);
}

constexpr std::uint32_t kMagnitudes = 0x7fff7fff;  ///< Masks out the signs of both elements of a pair.

/// Adding this to a pair of magnitudes carries into a sign bit only if that element is an infinity or a NaN.
INLINED std::uint32_t carry_from_special(Format format) { return 0x10001U << format.fraction_bits; }

INLINED bool all_finite(const Operand& operand, Format format) {
  std::uint32_t carries = 0;
#pragma GCC unroll 1  // If it were unrolled first, this loop would not be vectorised.
  for (int i = 0; i < kSide; ++i) {
#pragma GCC unroll 8
    for (const auto& pairs : operand.pairs) carries |= (pairs[i] & kMagnitudes) + carry_from_special(format);
  }
  return (carries & ~kMagnitudes) == 0;
}

/// These come from a table, because not every CPU can shift a vector's elements by different counts.
constexpr std::uint32_t kBitOf[kSide] = {1,   2,   4,    8,    16,   32,   64,    128,
                                         256, 512, 1024, 2048, 4096, 8192, 16384, 32768};

/// The part of A that holds all its nonzero elements. A small case's tiles are mostly padding or masked keys.
struct Extent {
  std::uint32_t rows = 0;  ///< One bit for each row that is not all zeros.
  int depth = 0;           ///< Rounded up to a depth that `accumulate_line` has code for.
};

INLINED Extent extent_of(const Operand& a) {
  std::uint32_t found = 0;  // The low 16 bits mark nonzero rows, and the next 8 mark nonzero pairs.
#pragma GCC unroll 1
  for (int row = 0; row < kSide; ++row) {
    const std::uint32_t bit = kBitOf[row];
#pragma GCC unroll 8
    for (int k = 0; k < kDepth / 2; ++k) {
      const auto magnitudes = static_cast<int>(a.pairs[k][row] & kMagnitudes);
      found |= static_cast<std::uint32_t>(-magnitudes >> 31) & (bit | 0x10000U << k);
    }
  }
  constexpr int kDepthForPairs[] = {0, 2, 8, 8, 8, kDepth, kDepth, kDepth, kDepth};
  return {found & 0xffffU, kDepthForPairs[std::bit_width(found >> 16U)]};
}

INLINED void decode(Operand& operand, int depth, Format format) {
  for (std::ptrdiff_t k = 0; k < depth / 2; ++k) {
#pragma GCC unroll 1
    for (int i = 0; i < kSide; ++i) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const std::uint32_t bits = operand.pairs[k][i] >> (16 * half);
        const Number number = decode(bits & 0x7fffU, bits >> 15U & 1U, format);
        operand.significand[2 * k + half][i] = number.significand;
        operand.exponent[2 * k + half][i] = number.exponent;
      }
    }
  }
}

/// Returns units * 2^(alignment - kFractionBits), truncated to fp32.
INLINED float cut_to_float(double units, int alignment) {
  const double exact = units * std::bit_cast<double>(std::int64_t{alignment - kFractionBits + 1023} << 52);
  const auto nearest = static_cast<float>(exact);
  const bool too_far =
      (std::fabs(static_cast<double>(nearest)) > std::fabs(exact)) & (std::fabs(exact) < 0x1p128);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(nearest) - (too_far ? 1 : 0));
}

/// Adds to `c` the first kUsed products of one line of `a` with each line of `b`. A and B may be swapped.
template <int kUsed>
INLINED void accumulate_finite(const Operand& a, int line, const Operand& b, float (&c)[kSide]) {
#pragma GCC unroll 1
  for (int i = 0; i < kSide; ++i) {
    const auto bits = std::bit_cast<std::uint32_t>(c[i]);
    const Number addend = decode(bits & 0x7fffffffU, bits >> 31U, kFp32);
    int alignment = larger(addend.exponent, kLowestAlignment);
    int exponents[kUsed];
#pragma GCC unroll 16
    for (int k = 0; k < kUsed; ++k) {
      exponents[k] = a.exponent[k][line] + b.exponent[k][i];
      alignment = larger(alignment, exponents[k]);
    }

    const int shift = kFractionBits - alignment;
    // Use two sums, because 17 terms of up to 2^27 would overflow one int.
    int sums[2] = {static_cast<int>(addend.significand * power_of_two(addend.exponent + shift)), 0};
#pragma GCC unroll 16
    for (int k = 0; k < kUsed; ++k) {
      // A term scaled by 2^-8 or less truncates to zero anyway, and the clamp avoids slow subnormals.
      const auto scale = std::bit_cast<float>(larger(exponents[k] + (shift + 127), 127 - 8) << 23);
      sums[k % 2] += static_cast<int>(a.significand[k][line] * b.significand[k][i] * scale);
    }
    const float sum = cut_to_float(static_cast<double>(sums[0]) + sums[1], alignment);
    c[i] = addend.exponent > kFp32.bias ? c[i] : sum;
  }
}

FOR_EACH_VECTOR_WIDTH void accumulate_line(const Operand& __restrict a, int line, const Operand& __restrict b,
                                           int depth, float (&__restrict c)[kSide]) {
  if (depth == 2) return accumulate_finite<2>(a, line, b, c);
  if (depth == 8) return accumulate_finite<8>(a, line, b, c);
  accumulate_finite<kDepth>(a, line, b, c);
}

/// Returns an infinity or a NaN as it is, and only the significand of a finite value, which cannot overflow.
float value_class(const Operand& operand, int k, int i, Format format) {
  const float significand = operand.significand[k][i];
  if (operand.exponent[k][i] <= format.bias) return significand;
  return std::fabs(significand) == 1 ? significand * INFINITY : NAN;
}

/// Where a product is an infinity or a NaN, this adds it to `c`, and `accumulate_finite` then keeps it.
void accumulate_special(const Operand& a, int row, const Operand& b, Format format, float (&c)[kSide]) {
  for (int column = 0; column < kSide; ++column) {
    float sum = 0;
    for (int k = 0; k < kDepth; ++k)
      sum += value_class(a, k, row, format) * value_class(b, k, column, format);
    if (!std::isfinite(sum)) c[column] += sum;
  }
}

/// The accumulators of a square. Lane 4 * g + t holds columns 2 * t and the next of rows g and g + 8, in each
/// of two fragments.
using Square = float[kSide][kSide];

/// If `pair` is false, fragment `tile` fills both halves of the square.
INLINED void load_square(const Lanes& lanes, std::ptrdiff_t tile, bool pair, Square& c) {
  for (int lane = 0; lane < kWarpSize; lane += 2) {
    for (int side = 0; side < 2; ++side) {
      const Quad left = load_quad(lanes[lane].result, pair ? tile + side : tile);
      const Quad right = load_quad(lanes[lane + 1].result, pair ? tile + side : tile);
      store_quad(c[lane / 4], 2 * side + lane / 2 % 2, low_halves(left, right));
      store_quad(c[lane / 4 + 8], 2 * side + lane / 2 % 2, high_halves(left, right));
    }
  }
}

INLINED void store_square(const Lanes& lanes, std::ptrdiff_t tile, bool pair, const Square& c) {
  for (int lane = 0; lane < kWarpSize; lane += 2) {
    void* const left = lanes[lane].result;
    void* const right = lanes[lane + 1].result;
    for (int side = 0; side < 2; ++side) {
      const Quad upper = load_quad(c[lane / 4], 2 * side + lane / 2 % 2);
      const Quad lower = load_quad(c[lane / 4 + 8], 2 * side + lane / 2 % 2);
      store_quad(left, pair ? tile + side : tile, low_halves(upper, lower));
      store_quad(right, pair ? tile + side : tile, high_halves(upper, lower));
    }
  }
}

/// The hardware returns only one NaN, and no negative zero.
INLINED void canonicalize(Square& c) {
  for (auto& row : c) {
#pragma GCC unroll 1
    for (float& x : row) x = std::isnan(x) ? std::bit_cast<float>(0x7fffffff) : x + 0.0F;
  }
}

/// Counts the leading columns of B and `c` after which all columns repeat the last. This is common, because
/// the kernels pad a tile that has few keys by repeating its last key.
INLINED int distinct_columns(const Operand& b, const Square& c) {
  std::uint32_t differing = 0;
#pragma GCC unroll 1
  for (int i = 0; i < kSide; ++i) {
    std::uint32_t bits = 0;
#pragma GCC unroll 8
    for (const auto& pairs : b.pairs) bits |= pairs[i] ^ pairs[kSide - 1];
#pragma GCC unroll 16
    for (const auto& row : c)
      bits |= std::bit_cast<std::uint32_t>(row[i]) ^ std::bit_cast<std::uint32_t>(row[kSide - 1]);
    differing |= kBitOf[i] & -static_cast<std::uint32_t>(bits != 0);
  }
  return static_cast<int>(std::bit_width(differing)) + 1;
}

/// Computes the first `count` columns, and copies the last of them to the remaining columns.
INLINED void accumulate_columns(const Operand& a, const Operand& b, int count, int depth, Square& c) {
  alignas(64) float line[kSide];
  for (int column = 0; column < count; ++column) {
    for (int row = 0; row < kSide; ++row) line[row] = c[row][column];
    accumulate_line(b, column, a, depth, line);
    if (column == count - 1) break;
    for (int row = 0; row < kSide; ++row) c[row][column] = line[row];
  }
  for (int row = 0; row < kSide; ++row) {
    const float last = line[row];
#pragma GCC unroll 1
    for (int i = 0; i < kSide; ++i) c[row][i] = i < count - 1 ? c[row][i] : last;
  }
}

/// Adds to `c` the product of operands that are finite.
INLINED void accumulate_within(const Extent& extent, const Operand& a, const Operand& b, Square& c) {
  const int rows = std::popcount(extent.rows);
  if (rows > 2 && b.pairs[0][kSide - 2] == b.pairs[0][kSide - 1]) {
    const int columns = distinct_columns(b, c);
    // A column costs more than a row, because its elements are not contiguous.
    if (3 * columns < 2 * rows) return accumulate_columns(a, b, columns, extent.depth, c);
  }
  for (std::uint32_t left = extent.rows; left != 0; left &= left - 1) {
    const int row = std::countr_zero(left);
    accumulate_line(a, row, b, extent.depth, c[row]);
  }
}

/// Whether a product with an all-zero A can be skipped: B must be finite, and no accumulator from fragment
/// `first` on may be a NaN or a negative zero. An odd `n` is never skipped, which keeps the code simple.
INLINED bool changes_nothing(const Lanes& lanes, std::ptrdiff_t first, int n, Format format) {
  if (n % 2 != 0) return false;
  using Signed = std::int32_t __attribute__((vector_size(16)));
  Quad carries = {};
  Signed uncanonical = {};
  for (std::ptrdiff_t j = 0; j < n; j += 2) {
    for (const Operands& lane : lanes) {
      carries |= (load_quad(lane.second, j / 2) & kMagnitudes) + carry_from_special(format);
      for (int side = 0; side < 2; ++side) {
        const Quad c = load_quad(lane.result, first + j + side);
        uncanonical |= (c == 0x80000000U) | (std::bit_cast<Signed>(c & 0x7fffffffU) > 0x7f800000);
      }
    }
  }
  const Quad faults = (carries & ~kMagnitudes) | std::bit_cast<Quad>(uncanonical);
  return (faults[0] | faults[1] | faults[2] | faults[3]) == 0;
}

FOR_EACH_VECTOR_WIDTH void multiply(const Lanes& lanes, int m, int n, Format format) {
  Operand a;
  Operand b;
  alignas(64) Square c;
  for (std::ptrdiff_t i = 0; i < m; ++i) {
    load_a(lanes, i, a);
    const Extent extent = extent_of(a);
    if (extent.rows == 0 && changes_nothing(lanes, i * n, n, format)) continue;
    const bool finite_a = all_finite(a, format);
    decode(a, extent.depth, format);
    for (int j = 0; j < n; j += 2) {
      const bool pair = j + 1 < n;
      load_b(lanes, j, pair, b);
      load_square(lanes, i * n + j, pair, c);
      if (finite_a && all_finite(b, format)) {
        decode(b, extent.depth, format);
        accumulate_within(extent, a, b, c);
      } else {
        // Zero times an infinity or a NaN is not zero, so nothing may be left out.
        decode(a, kDepth, format);
        decode(b, kDepth, format);
        for (int row = 0; row < kSide; ++row) {
          accumulate_special(a, row, b, format, c[row]);
          accumulate_line(a, row, b, kDepth, c[row]);
        }
      }
      canonicalize(c);
      store_square(lanes, i * n + j, pair, c);
    }
  }
}

}  // namespace

void multiply_lanes(const Lanes& lanes, int m, int n, bool bf16) {
  multiply(lanes, m, n, bf16 ? kBf16 : kFp16);
}

}  // namespace attnfuzz::simt::cpu
