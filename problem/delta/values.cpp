#include "problem/delta/values.hpp"

#include <algorithm>
#include <bit>
#include <numbers>

#include "support/mix_bits.hpp"

namespace attnfuzz::delta {
namespace {

enum class Draw { q, k, v, gate, beta, common, pace, a_log, dt_bias, state, length };

/// An endless list of independent numbers.
class Numbers {
 public:
  Numbers(const Values& values, Draw draw, Place place) {
    for (const std::int64_t word : {std::int64_t{values.seed}, static_cast<std::int64_t>(draw),
                                    std::int64_t{place.sequence}, place.position, std::int64_t{place.head}})
      key_ = mix_bits(key_ + kGoldenStep + static_cast<std::uint64_t>(word));
  }

  std::size_t below(std::size_t index, std::size_t bound) const { return (bits(index) >> 32U) % bound; }
  /// Returns an odd multiple of 2^-24 between -1 and 1.
  float uniform(std::size_t index) const {
    return static_cast<float>(static_cast<std::int32_t>((bits(index) >> 39U) | 1U) - (1 << 24)) * 0x1p-24F;
  }
  float between(std::size_t index, float low, float high) const {
    return low + (high - low) * std::abs(uniform(index));
  }
  /// Its magnitude is at least 1/2, so every element of a probe counts.
  float far_from_zero(std::size_t index) const {
    const float value = uniform(index);
    return value / 2 + std::copysign(0.5F, value);
  }

 private:
  std::uint64_t bits(std::size_t index) const { return mix_bits(key_ + index); }

  std::uint64_t key_ = 0x64656c7461U;
};

/// This is within 0.06 of the natural logarithm and, unlike std::log, the same on every machine.
float rough_log(float x) {
  const auto exponent =
      static_cast<float>(std::bit_cast<std::int32_t>(x) - std::bit_cast<std::int32_t>(1.0F));
  return exponent * 0x1p-23F * std::numbers::ln2_v<float>;
}

/// An activation cannot give a gate of 0, so it aims at a very weak one.
float activated_decay(const Values& values) { return std::max(values.decay, 0x1p-10F); }

void fill_unit_vector(const Values& values, Draw draw, Place place, std::span<float> row) {
  const Numbers own(values, draw, place);
  const Numbers common(values, Draw::common, {.head = place.head});
  for (std::size_t c = 0; c < row.size(); ++c) row[c] = (1 - values.likeness) * own.uniform(c);
  for (std::size_t c = 0; c < row.size() && values.likeness > 0; ++c)
    row[c] += values.likeness * common.uniform(c);
  double squares = 0;
  for (const double value : row) squares += value * value;
  const auto factor = static_cast<float>(squares > 0 ? 1 / std::sqrt(squares) : 0);
  for (float& value : row) value *= factor;
}

void fill_one_hot(const Values& values, Place place, std::span<float> q, std::span<float> k) {
  const Numbers numbers(values, Draw::k, place);
  std::ranges::fill(q, 0);
  std::ranges::fill(k, 0);
  const std::size_t written = k.size() == 1 ? 0 : 1 + numbers.below(0, k.size() - 1);
  k[written] = std::copysign(1.0F, numbers.uniform(1));
  q[written] = 1;
  q[numbers.below(2, q.size())] += 0.5F;
}

}  // namespace

void fill_q_and_k(const Values& values, const Rule& rule, Place place, std::span<float> q,
                  std::span<float> k) {
  if (values.keys == Keys::one_hot) {
    fill_one_hot(values, place, q, k);
  } else {
    fill_unit_vector(values, Draw::q, place, q);
    fill_unit_vector(values, Draw::k, place, k);
  }
  const Numbers numbers(values, Draw::length, place);
  const bool is_zero = values.zero_rows && numbers.below(0, 8) == 0;
  const auto length = [&](std::size_t index) -> float {
    if (is_zero || !rule.l2norm) return is_zero ? 0 : 1;
    // The places in which libraries put an epsilon of 1e-6 agree to within 1% on the shortest of these.
    return values.short_rows ? 0x1p-7F * numbers.between(index, 1, 3) : numbers.between(index, 2, 12);
  };
  const float q_length = length(1);
  const float k_length = length(2);
  for (float& value : q) value *= q_length;
  for (float& value : k) value *= k_length;
}

void fill_v(const Values& values, Place place, std::span<float> v) {
  const Numbers numbers(values, Draw::v, place);
  for (std::size_t c = 0; c < v.size(); ++c)
    v[c] = values.gain * (values.keys == Keys::one_hot ? numbers.far_from_zero(c) : numbers.uniform(c));
}

void fill_gate(const Values& values, const Rule& rule, Place place, std::span<float> g) {
  const Numbers numbers(values, Draw::gate, place);
  const Numbers paces(values, Draw::pace, {.head = place.head});
  const bool has_spikes = values.gates == Gates::spikes;
  const float share_of_bound = rule.gate == Gate::bounded ? activated_decay(values) / -rule.lower_bound : 1;
  for (std::size_t c = 0; c < g.size(); ++c) {
    const bool is_spike = numbers.below(g.size() + c, 8) == 0;
    if (rule.gate == Gate::log) {
      const float even = numbers.between(c, 0, 2) * paces.between(c, 0.5F, 1.5F);
      g[c] = -values.decay * (!has_spikes ? even : is_spike ? numbers.between(c, 2, 4) : 0);
    } else if (has_spikes) {
      // Beyond 89 a softplus or a sigmoid that is written as in the textbook overflows fp32.
      g[c] = (is_spike ? 1.0F : -1.0F) * numbers.between(c, 10, 96);
    } else {
      g[c] = 3 * numbers.uniform(c) + std::min(rough_log(share_of_bound), 2.0F);
    }
  }
}

float beta_at(const Values& values, const Rule& rule, Place place) {
  const Numbers numbers(values, Draw::beta, place);
  // A key that is rounded to bf16 can be slightly longer than 1, and then a beta of 2 would let the state
  // grow.
  const bool is_doubled = rule.negative_eigenvalues;
  if (rule.beta_sigmoid) {
    const float highest = is_doubled ? 4 : 30;
    if (values.betas == Betas::steps)
      return std::array{-30.0F, 0.0F, highest, highest}.at(numbers.below(0, 4));
    return values.betas == Betas::small ? numbers.between(0, -8, -3) : 4 * numbers.uniform(0);
  }
  const float largest = is_doubled ? 1.96875F : 1;
  if (values.betas == Betas::steps)
    return largest * std::array{0.0F, 0.5F, 1.0F, 1.0F}.at(numbers.below(0, 4));
  return numbers.between(0, 0, values.betas == Betas::small ? largest / 16 : largest);
}

float a_log_of(const Values& values, const Rule& rule, int head) {
  const float spread = 0.375F * Numbers(values, Draw::a_log, {.head = head}).uniform(0);
  if (rule.gate == Gate::bounded) return spread;
  return spread + rough_log(activated_decay(values) / (values.gates == Gates::spikes ? 32.0F : 2.0F));
}

void fill_dt_bias(const Values& values, int head, std::span<float> bias) {
  const Numbers numbers(values, Draw::dt_bias, {.head = head});
  for (std::size_t c = 0; c < bias.size(); ++c) bias[c] = numbers.uniform(c);
}

void fill_state(const Values& values, std::int64_t owner, int head, std::span<float> state) {
  const Numbers numbers(values, Draw::state, {.position = owner, .head = head});
  for (std::size_t i = 0; i < state.size(); ++i) state[i] = values.gain * numbers.far_from_zero(i);
}

}  // namespace attnfuzz::delta
