#include "oracle/attention/causes/step_variants.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

namespace attnfuzz::oracle {
namespace {

Roundings::Rounding to_type(Dtype dtype) {
  return [dtype](double value) { return round_to(dtype, static_cast<float>(value)); };
}

/// Keeps `bits` fraction bits of an fp32 number.
Roundings::Rounding to_bits(unsigned bits, bool truncates) {
  return [=](double value) {
    const auto word = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    const unsigned shift = 23 - bits;
    return std::bit_cast<float>((truncates ? word >> shift : shift_to_nearest(word, shift)) << shift);
  };
}

/// A kernel may fold the scale into Q, with log2(e) if it uses exp2, and may round that factor first.
void add_scaled_q(const Roundings& base, double scale, const Roundings::Rounding& round, bool rounds_factor,
                  Variants& variants) {
  for (const double factor : {scale, scale * std::numbers::log2e}) {
    for (const double used : {factor, rounds_factor ? round(factor) : factor}) {
      Roundings& variant = variants.emplace_back(base);
      variant.q = round;
      variant.q_factor = used;
      variant.scale_error = used / factor;
    }
  }
  // PyTorch's plain attention gives Q and K the square root each.
  Roundings& both = variants.emplace_back(base);
  both.q = both.k = round;
  both.q_factor = both.k_factor = std::sqrt(std::abs(scale));
}

void add_narrow_operands(const Roundings& base, double scale, const Roundings::Rounding& round,
                         Variants& variants) {
  // The weights' roundings depend on the running maximum, so they can be reproduced only within one tile.
  for (const bool with_weights : {true, false}) {
    Roundings operands = base;
    operands.q = operands.k = operands.v = round;
    if (with_weights) operands.weight = round;
    variants.push_back(operands);
    add_scaled_q(operands, scale, round, false, variants);
  }
}

/// Returns the ways in which kernels take the step on top of `base`. There are none for a step that has no
/// model.
Variants variants_on(Step step, const Roundings& base, const RowUnderTest& row) {
  const Setting setting = setting_of(row.semantics, row.request);
  const Roundings::Rounding to_q = to_type(setting.working(setting.q));
  const double scale = row.rule.scale != 0 ? row.rule.scale : 1;
  Variants variants;
  switch (step) {
    case Step::scaled_q: add_scaled_q(base, scale, to_q, true, variants); break;
    case Step::narrow_scores:
      variants.assign(3, base);
      variants[0].dot = variants[0].score = variants[1].dot = variants[2].score = to_q;
      break;
    case Step::tf32:
      for (const bool truncates : {true, false})
        add_narrow_operands(base, scale, to_bits(10, truncates), variants);
      break;
    case Step::bf16_operands: add_narrow_operands(base, scale, to_type(Dtype::bf16), variants); break;
    case Step::descaled_kv:
      variants.push_back(base);
      variants[0].k = variants[0].v = to_q;
      variants[0].descales_first = true;
      break;
    case Step::fp8_q:
      variants.push_back(base);
      variants[0].q = to_type(setting.k);
      add_scaled_q(base, scale, to_type(setting.k), false, variants);
      break;
    case Step::fp8_weights:
      // Kernels scale the weights up first, to use the type's range.
      for (const double gain : {1, 256, 448}) {
        for (const bool in_denominator : {false, true}) {
          Roundings& variant = variants.emplace_back(base);
          variant.weight = [gain, to_v = to_type(setting.v)](double weight) {
            return to_v(weight * gain) / gain;
          };
          variant.sums_rounded_weights = in_denominator;
        }
      }
      break;
    case Step::fp8_sums:
      variants.push_back(base);
      variants[0].over_columns = fp8_sum;
      break;
    default: break;
  }
  return variants;
}

}  // namespace

Variants variants_of(const Hypothesis& steps, const RowUnderTest& row) {
  Variants variants{Roundings{}};
  for (const Change& change : steps) {
    Variants combined;
    for (const Roundings& base : variants)
      std::ranges::move(variants_on(*from_name<Step>(change.fault->name), base, row),
                        std::back_inserter(combined));
    variants = std::move(combined);
  }
  return variants;
}

double fp8_sum(std::span<const double> terms) {
  constexpr std::size_t kAtOnce = 32;
  double total = 0;
  for (std::size_t first = 0; first < terms.size(); first += kAtOnce) {
    const auto group = terms.subspan(first, std::min(kAtOnce, terms.size() - first));
    double largest = std::abs(total);
    for (const double term : group) largest = std::max(largest, std::abs(term));
    if (largest == 0) continue;
    const double unit = std::ldexp(1.0, std::ilogb(largest) - 13);
    total = std::trunc(total / unit) * unit;
    for (const double term : group) total += std::trunc(term / unit) * unit;
  }
  return total;
}

}  // namespace attnfuzz::oracle
