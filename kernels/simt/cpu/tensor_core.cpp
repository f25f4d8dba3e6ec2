// An H100's mma.m16n8k16 with 16-bit operands and an fp32 accumulator (arXiv 2512.07004).
//
// Each element takes 16 exact products and the accumulator, aligns them to the largest exponent, cuts each
// toward zero at 25 fraction bits, adds them exactly, and cuts the sum toward zero to fp32. A product's
// exponent is the sum of its operands', so its significand may reach 4.
//
// The loops over columns are free of branches and have a fixed width, for the compiler to vectorise them.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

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
constexpr int kSide = 16;  ///< Of the square that is computed at a time: two instructions side by side.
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

/// std::max chooses between references, which can keep a loop from being vectorised.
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

/// 16 by 16 elements of an operand, indexed by the summed axis and then by A's row or B's column.
struct alignas(64) Operand {
  float significand[kDepth][kSide];
  int exponent[kDepth][kSide];
  int highest_exponent[kSide];
};

/// Pairs of elements along the summed axis, as the lanes hold them.
using Words = std::uint32_t[kDepth / 2][kSide];

INLINED void decode(const Words& words, Format format, Operand& operand) {
  std::fill_n(operand.highest_exponent, kSide, kExponentOfZero);
  for (int k = 0; k < kDepth; ++k) {
#pragma GCC unroll 1  // Unrolled first, the loop would not be vectorised.
    for (int i = 0; i < kSide; ++i) {
      const std::uint32_t bits = words[k / 2][i] >> (k % 2 * 16);
      const Number number = decode(bits & 0x7fffU, bits >> 15U & 1U, format);
      operand.significand[k][i] = number.significand;
      operand.exponent[k][i] = number.exponent;
      operand.highest_exponent[i] = larger(operand.highest_exponent[i], number.exponent);
    }
  }
}

INLINED void load_a(const Lanes& lanes, std::ptrdiff_t tile, Format format, Operand& a) {
  alignas(64) Words words;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto* fragment = static_cast<const std::uint32_t*>(lanes[lane].first) + 4 * tile;
    for (int i = 0; i < 4; ++i) words[lane % 4 + i / 2 * 4][lane / 4 + i % 2 * 8] = fragment[i];
  }
  decode(words, format, a);
}

/// Takes the fragments `tile` and `tile + 1`, or the first twice if there is no `pair`.
INLINED void load_b(const Lanes& lanes, std::ptrdiff_t tile, bool pair, Format format, Operand& b) {
  alignas(64) Words words;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto* fragment = static_cast<const std::uint32_t*>(lanes[lane].second) + 2 * tile;
    for (int i = 0; i < 4; ++i)
      words[lane % 4 + i % 2 * 4][lane / 4 + i / 2 * 8] = fragment[pair ? i : i % 2];
  }
  decode(words, format, b);
}

/// `units` steps of 2^(alignment - kFractionBits), cut toward zero to fp32.
INLINED float cut_to_float(double units, int alignment) {
  const double exact = units * std::bit_cast<double>(std::int64_t{alignment - kFractionBits + 1023} << 52);
  const auto nearest = static_cast<float>(exact);
  const bool too_far =
      (std::fabs(static_cast<double>(nearest)) > std::fabs(exact)) & (std::fabs(exact) < 0x1p128);
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(nearest) - (too_far ? 1 : 0));
}

INLINED void accumulate_finite(const Operand& a, int row, const Operand& b, float (&c)[kSide]) {
  for (int column = 0; column < kSide; ++column) {
    const auto bits = std::bit_cast<std::uint32_t>(c[column]);
    const Number addend = decode(bits & 0x7fffffffU, bits >> 31U, kFp32);
    int alignment = larger(addend.exponent, kLowestAlignment);
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k)
      alignment = larger(alignment, a.exponent[k][row] + b.exponent[k][column]);

    const int shift = kFractionBits - alignment;
    // Two sums, because 17 terms of up to 2^27 do not fit in one.
    int sums[2] = {static_cast<int>(addend.significand * power_of_two(addend.exponent + shift)), 0};
#pragma GCC unroll 16
    for (int k = 0; k < kDepth; ++k) {
      // Terms under 2^-8 are cut to nothing either way, and the floor keeps slow subnormals out.
      const float scale = power_of_two(larger(a.exponent[k][row] + b.exponent[k][column] + shift, -8));
      sums[k % 2] += static_cast<int>(a.significand[k][row] * b.significand[k][column] * scale);
    }
    const float sum = cut_to_float(static_cast<double>(sums[0]) + sums[1], alignment);
    c[column] = addend.exponent > kFp32.bias ? c[column] : sum;
  }
}

/// Keeps all that matters to a sum with an infinity or a NaN in it: finite values become their significands.
float value_class(const Operand& operand, int k, int i, Format format) {
  const float significand = operand.significand[k][i];
  if (operand.exponent[k][i] <= format.bias) return significand;
  return std::fabs(significand) == 1 ? significand * INFINITY : NAN;
}

/// Where an operand is not finite, replaces the accumulator with the result, which `accumulate_finite` keeps.
void accumulate_special(const Operand& a, int row, const Operand& b, Format format, float (&c)[kSide]) {
  for (int column = 0; column < kSide; ++column) {
    float sum = 0;
    for (int k = 0; k < kDepth; ++k)
      sum += value_class(a, k, row, format) * value_class(b, k, column, format);
    if (!std::isfinite(sum)) c[column] += sum;
  }
}

/// Adds a times b to the accumulator fragments `tile` and, with `pair`, `tile + 1`.
INLINED void accumulate(const Lanes& lanes, const Operand& a, const Operand& b, std::ptrdiff_t tile,
                        bool pair, Format format) {
  const bool special_b = *std::max_element(b.highest_exponent, b.highest_exponent + kSide) > format.bias;
  const std::size_t pieces = pair ? 8 : 4;
  for (int row = 0; row < kSide; ++row) {
    // Most rows of a small case are padding.
    if (a.highest_exponent[row] == kExponentOfZero && !special_b) continue;
    const auto piece = [&](std::size_t i) {
      return static_cast<float*>(lanes[row % 8 * std::size_t{4} + i % 4].result) + 4 * (tile + i / 4) +
             std::ptrdiff_t{row} / 8 * 2;
    };
    alignas(64) float c[kSide];
    for (std::size_t i = 0; i < 8; ++i) std::memcpy(&c[2 * i], piece(i & (pieces - 1)), 2 * sizeof(float));
    if (special_b || a.highest_exponent[row] > format.bias) accumulate_special(a, row, b, format, c);
    accumulate_finite(a, row, b, c);
    for (std::size_t i = 0; i < 8; ++i) std::memcpy(piece(i & (pieces - 1)), &c[2 * i], 2 * sizeof(float));
  }
}

/// The hardware returns only one NaN, and no negative zero.
INLINED void canonicalize(const Lanes& lanes, int count) {
  for (const Operands& lane : lanes) {
    auto* c = static_cast<float*>(lane.result);
    for (int i = 0; i < count; ++i) c[i] = std::isnan(c[i]) ? std::bit_cast<float>(0x7fffffff) : c[i] + 0.0F;
  }
}

FOR_EACH_VECTOR_WIDTH void multiply(const Lanes& lanes, int m, int n, Format format) {
  constexpr int kTilesAtOnce = 4;
  Operand a[kTilesAtOnce];
  Operand b;
  for (int first = 0; first < m; first += kTilesAtOnce) {
    const int count = std::min(kTilesAtOnce, m - first);
    for (int i = 0; i < count; ++i) load_a(lanes, first + i, format, a[i]);
    for (int j = 0; j < n; j += 2) {
      load_b(lanes, j, j + 1 < n, format, b);
      for (int i = 0; i < count; ++i) accumulate(lanes, a[i], b, (first + i) * n + j, j + 1 < n, format);
    }
  }
  canonicalize(lanes, 4 * m * n);
}

}  // namespace

void multiply_lanes(const Lanes& lanes, int m, int n, bool bf16) {
  multiply(lanes, m, n, bf16 ? kBf16 : kFp16);
}

}  // namespace attnfuzz::simt::cpu
