#include "problem/attention/rotary.hpp"

#include "support/members.hpp"
#include "support/mix_bits.hpp"

namespace attnfuzz {

Turn2d table_entry(const Rotary& rotary, Dtype dtype, std::int64_t position, int pair) {
  const std::uint64_t bits =
      mix_bits(mix_bits(static_cast<std::uint64_t>(position) + kGoldenStep) + (pair + 1) * kGoldenStep);
  Turn2d turn;
  if (rotary.angles == Angles::any) {
    // With t as the tangent of half the angle, only exactly rounded operations are needed.
    const double t = static_cast<double>(bits >> 48U) * 0x1p-16;
    turn = {round_to(dtype, static_cast<float>((1 - t * t) / (1 + t * t))),
            round_to(dtype, static_cast<float>(2 * t / (1 + t * t)))};
  }
  for (std::uint64_t quarters = bits % 4; quarters > 0; --quarters) turn = {0 - turn.sin, turn.cos};
  return turn;
}

void rotate_row(const Rotary& rotary, Dtype dtype, std::int64_t position, int direction,
                std::span<float> row) {
  for (int pair = 0; pair < rotary.size / 2; ++pair) {
    const auto [first, second] = rotary.columns_of(pair);
    const Turn2d turn = table_entry(rotary, dtype, position, pair);
    const double x = row[first];
    const double y = row[second];
    row[first] = static_cast<float>(x * turn.cos - y * turn.sin * direction);
    row[second] = static_cast<float>(x * turn.sin * direction + y * turn.cos);
  }
}

void members(Members& m, Rotary& rotary) {
  m.required("size", rotary.size);
  m("interleaved", rotary.interleaved);
  m("angles", rotary.angles);
}

}  // namespace attnfuzz
