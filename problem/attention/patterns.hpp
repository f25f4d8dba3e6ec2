// The formulas behind values.hpp, for the host and the GPU. `Fields` is Values, or has the same members.
//
// Every value is an integer times at most two factors, each product rounded once, so all machines agree.
#pragma once

#include <algorithm>

#include "problem/attention/values.hpp"
#include "support/anywhere.hpp"
#ifndef __CUDACC__
#include "support/simd.hpp"
#endif

namespace attnfuzz::patterns {

enum class Stream { q, k, v };

/// Random bits for the columns of one row.
class RowBits {
 public:
  ATTNFUZZ_ANYWHERE RowBits(std::uint32_t seed, Stream stream, RowId row) {
    for (const std::int64_t part : {std::int64_t{seed}, static_cast<std::int64_t>(stream),
                                    std::int64_t{row.sequence}, row.position, std::int64_t{row.head}}) {
      key_ = mix_bits(key_ + kGoldenStep + static_cast<std::uint64_t>(part));
    }
  }

  ATTNFUZZ_ANYWHERE std::uint64_t at(std::size_t column) const {
    return mix_bits(key_ + (column + 1) * kGoldenStep);
  }

  /// Approximates a unit normal by the sum of four uniform numbers, so it never exceeds 3.47.
  ATTNFUZZ_ANYWHERE float normal(std::size_t column) const {
    const std::uint64_t bits = at(column);
    const std::uint64_t pairs = (bits & 0x0000ffff0000ffffU) + ((bits >> 16U) & 0x0000ffff0000ffffU);
    const auto sum = static_cast<std::int32_t>((pairs & 0xffffffffU) + (pairs >> 32U));
    return static_cast<float>(sum - 2 * 0xffff) * 0x1.bb67aep-16F;  // sqrt(3) / 2^16
  }

  /// Returns a value in [1, 2) that fp16, bf16 and fp32 all hold exactly.
  ATTNFUZZ_ANYWHERE float mark(std::size_t column) const {
    return static_cast<float>(128 + (at(column) & 127U)) * 0x1p-7F;
  }

  ATTNFUZZ_ANYWHERE void fill_normal(float gain, std::span<float> columns) const {
    const auto loop = [bits = *this, gain, columns] {
      for (std::size_t c = 0; c < columns.size(); ++c) columns[c] = bits.normal(c) * gain;
    };
#ifdef __CUDACC__
    loop();
#else
    vectorised(loop);
#endif
  }

 private:
  std::uint64_t key_ = 0;
};

/// Rising and falling scores write a key's position in base 64 over two columns, as bf16 has only 8 bits.
inline constexpr int kRampBase = 64;

ATTNFUZZ_ANYWHERE void set_if_present(std::span<float> columns, std::size_t column, float value) {
  if (column < columns.size()) columns[column] = value;
}

/// Writes zeros, with noise in the last column only. More nonzero terms would widen a large score's bound.
ATTNFUZZ_ANYWHERE void fill_sparse(const RowBits& bits, std::span<float> columns) {
  std::fill(columns.begin(), columns.end(), 0.0F);
  columns.back() = 4 * bits.normal(0);
}

/// The first eighth of the columns make the scores. Of the others, Q has one mark in the first half and K in
/// the second, so those columns of dK and dQ each show the gradients of a few scores.
ATTNFUZZ_ANYWHERE void fill_comb(const RowBits& bits, float gain, bool is_q, std::int64_t position,
                                 std::span<float> columns) {
  const auto size = static_cast<std::int64_t>(columns.size());
  const std::int64_t scoring = (size + 7) / 8;
  const std::int64_t teeth = (size - scoring) / 2;
  std::fill(columns.begin(), columns.end(), 0.0F);
  bits.fill_normal(gain, columns.first(scoring));
  if (teeth > 0) columns[scoring + (is_q ? 0 : teeth) + (position % teeth + teeth) % teeth] = bits.mark(0);
}

ATTNFUZZ_ANYWHERE float spelling(RowId row, std::size_t column) {
  const std::array<std::int64_t, 4> digits{row.sequence, row.head, row.position, row.position / 256};
  return static_cast<float>(1 + digits[column % 4] % 256);
}

template <class Fields>
ATTNFUZZ_ANYWHERE void q(const Fields& values, RowId row, std::span<float> columns) {
  const RowBits bits(values.seed, Stream::q, row);
  const float gain = values.score_gain;
  switch (values.scores) {
    case ScorePattern::normal: bits.fill_normal(gain, columns); return;
    case ScorePattern::peaked: bits.fill_normal(8 * gain, columns); return;
    case ScorePattern::flat: std::fill(columns.begin(), columns.end(), 0.0F); return;
    case ScorePattern::rising:
    case ScorePattern::falling: {
      const float step = values.scores == ScorePattern::rising ? gain : -gain;
      fill_sparse(bits, columns);
      columns[0] = step * kRampBase;
      set_if_present(columns, 1, step);
      return;
    }
    case ScorePattern::far_below:
    case ScorePattern::far_apart:
      fill_sparse(bits, columns);
      columns[0] = 16 * gain;
      return;
    case ScorePattern::needle:
      bits.fill_normal(1, columns);
      columns[0] = 16 * gain;
      return;
    case ScorePattern::comb: fill_comb(bits, gain, true, row.position + row.head, columns); return;
  }
}

template <class Fields>
ATTNFUZZ_ANYWHERE void k_before_gain(const Fields& values, RowId row, std::span<float> columns) {
  const RowBits bits(values.seed, Stream::k, row);
  bits.fill_normal(1, columns);
  switch (values.scores) {
    case ScorePattern::normal:
    case ScorePattern::peaked:
    case ScorePattern::flat: return;
    case ScorePattern::rising:
    case ScorePattern::falling: {
      const std::int64_t high_digit = row.position / kRampBase;
      columns[0] = static_cast<float>(high_digit);
      set_if_present(columns, 1, static_cast<float>(row.position % kRampBase));
      return;
    }
    case ScorePattern::far_below: columns[0] = -256; return;
    case ScorePattern::far_apart:
      columns[0] = static_cast<float>(256 * (static_cast<int>(bits.at(0) % 3) - 1));
      return;
    case ScorePattern::needle: columns[0] = row.position == values.needle ? 16 : 0; return;
    case ScorePattern::comb: fill_comb(bits, 1, false, row.position, columns); return;
  }
}

template <class Fields>
ATTNFUZZ_ANYWHERE void k(const Fields& values, RowId row, std::span<float> columns) {
  k_before_gain(values, row, columns);
  if (values.k_gain == 1) return;
  for (float& column : columns) column *= values.k_gain;
}

template <class Fields>
ATTNFUZZ_ANYWHERE void v(const Fields& values, RowId row, std::span<float> columns) {
  const RowBits bits(values.seed, Stream::v, row);
  const float gain = values.v_gain;
  const auto size = static_cast<std::int64_t>(columns.size());
  const auto probes = static_cast<std::int64_t>(values.probes.size());
  switch (values.v) {
    case ValuePattern::normal: bits.fill_normal(gain, columns); return;
    case ValuePattern::stripes:
      std::fill(columns.begin(), columns.end(), 0.0F);
      columns[row.position % size] = bits.mark(0) * gain;
      return;
    case ValuePattern::probe:
      std::fill(columns.begin(), columns.end(), 0.0F);
      for (std::int64_t i = 0; i < probes; ++i) {
        const std::int64_t column = (row.position - values.probes[i]) * probes + i;
        if (column >= 0 && column < size) columns[column] = bits.mark(0) * gain;
      }
      return;
    case ValuePattern::spelled:
      for (std::size_t c = 0; c < columns.size(); ++c) columns[c] = spelling(row, c) * gain;
      return;
    case ValuePattern::one_sign:
      for (std::size_t c = 0; c < columns.size(); ++c) columns[c] = bits.mark(c) * gain;
      return;
  }
}

}  // namespace attnfuzz::patterns
