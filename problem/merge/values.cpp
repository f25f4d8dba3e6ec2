// The values of a merge case. A saved case means the same numbers in every release.
#include <limits>

#include "problem/merge/case.hpp"
#include "support/mix_bits.hpp"

namespace attnfuzz::merge {
namespace {

/// The independent draws of a row. Those of b come right after those of a.
enum class MergeDraw { empty, level, gap, leader, mark_of_a, mark_of_b, columns_of_a, columns_of_b };

std::uint64_t merge_bits(const MergeValues& values, MergeRow row, MergeDraw draw, int part = 0) {
  std::uint64_t bits = 0x6d65726765U;
  for (const std::int64_t word :
       {std::int64_t{values.seed}, row.token, std::int64_t{row.head}, static_cast<std::int64_t>(draw) + part})
    bits = mix_bits(bits + kGoldenStep + static_cast<std::uint64_t>(word));
  return bits;
}

/// Returns an odd multiple of 2^-24 between -1 and 1.
float merge_uniform(std::uint64_t bits) {
  return static_cast<float>(static_cast<std::int32_t>((bits >> 39U) | 1U) - (1 << 24)) * 0x1p-24F;
}

template <class E>
E drawn_member(EnumSet<E> set, std::uint64_t bits) {
  std::array<E, every<E>().size()> members{};
  std::size_t count = 0;
  for (const E member : every<E>()) {
    if (set.has(member)) members.at(count++) = member;
  }
  return members.at((bits >> 32U) % count);
}

}  // namespace

float part_lse(const MergeValues& values, int part, MergeRow row) {
  constexpr float kEmpty = std::numeric_limits<float>::infinity();
  const EmptyParts empty = drawn_member(values.empty, merge_bits(values, row, MergeDraw::empty));
  if (empty == EmptyParts::both || empty == (part == 0 ? EmptyParts::a : EmptyParts::b)) {
    const EmptyLse mark = drawn_member(values.empty_lse, merge_bits(values, row, MergeDraw::mark_of_a, part));
    return mark == EmptyLse::plus_infinity ? kEmpty : -kEmpty;
  }
  const float larger =
      values.lse_level + values.lse_spread * merge_uniform(merge_bits(values, row, MergeDraw::level));
  const auto leader = static_cast<int>(merge_bits(values, row, MergeDraw::leader) >> 63U);
  if (empty != EmptyParts::neither || part == leader) return larger;
  const float share = merge_uniform(merge_bits(values, row, MergeDraw::gap));
  return larger - values.lse_gap * (share < 0 ? -share : share);
}

void fill_part(const MergeValues& values, int part, MergeRow row, std::span<float> columns) {
  const bool mirrored = values.pattern == PartPattern::opposite && part == 1;
  const std::uint64_t bits = merge_bits(values, row, MergeDraw::columns_of_a, mirrored ? 0 : part);
  for (std::size_t column = 0; column < columns.size(); ++column) {
    const float value = values.pattern == PartPattern::weights
                            ? static_cast<float>(static_cast<int>(column % 2) == part)
                            : merge_uniform(mix_bits(bits + column));
    columns[column] = (mirrored ? -value : value) * values.gain;
  }
}

}  // namespace attnfuzz::merge
