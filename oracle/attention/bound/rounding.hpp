// The rounding errors that the declared steps add to each stage of attention.
#pragma once

#include "oracle/attention/bound/magnitudes.hpp"
#include "oracle/attention/setting.hpp"
#include "oracle/rounding.hpp"

namespace attnfuzz::oracle {

/// Whether `step` is declared and applies to a tensor that is fp32, or is FP8 and may be widened to fp32.
constexpr bool takes_fp32_step(const Setting& setting, Step step, Dtype stored) {
  return setting.arithmetic.steps.has(step) && (stored == Dtype::fp32 || is_fp8(stored));
}

/// The relative error of converting an fp32 operand to the matrix unit's input format, TF32 or bf16.
constexpr double operand_error(const Setting& setting, Dtype stored) {
  return (takes_fp32_step(setting, Step::tf32, stored) ? kTf32Cut : 0) +
         (takes_fp32_step(setting, Step::bf16_operands, stored) ? roundoff(Dtype::bf16, setting.arithmetic)
                                                                : 0);
}

constexpr bool rounds_q_to_fp8(const Setting& setting) {
  return !is_fp8(setting.q) && setting.takes(Step::fp8_q, setting.k);
}

/// The relative error that the declared steps add to an element of Q before it is multiplied by K.
constexpr double q_error(const Setting& setting) {
  const Arithmetic& arithmetic = setting.arithmetic;
  const double scaled = std::max(roundoff(setting.working(setting.q), arithmetic),
                                 arithmetic.steps.has(Step::tf32) ? kTf32Cut : 0);
  return (arithmetic.steps.has(Step::scaled_q) ? scaled : 0) + operand_error(setting, setting.q) +
         (setting.is_q_rotated ? roundoff(setting.q, arithmetic) : 0) +
         (rounds_q_to_fp8(setting) ? unit_roundoff(setting.k) : 0);
}

constexpr bool rounds_after_descale(const Setting& setting, Dtype stored, double descale) {
  return setting.takes(Step::descaled_kv, stored) && (descale != 1 || setting.is_scaled);
}

/// The relative error that the declared steps add to an element of K or V before it is multiplied.
constexpr double kv_error(const Setting& setting, Dtype stored, double descale) {
  // A kernel's product with a scale is rounded, and so is the oracle's. A descale may be folded into the
  // scale.
  const double scaling = setting.is_scaled ? 3 * kEpsilon : 0;
  return scaling + operand_error(setting, stored) +
         (rounds_after_descale(setting, stored, descale)
              ? roundoff(setting.working(stored), setting.arithmetic)
              : 0);
}

/// The relative error of one addition in the dot products of Q and K.
constexpr double dot_epsilon(const Setting& setting) {
  const bool is_q_fp8 = is_fp8(setting.q) || rounds_q_to_fp8(setting);
  return is_q_fp8 && setting.takes(Step::fp8_sums, setting.k) ? kFp8SumEpsilon : kEpsilon;
}

/// Whether declared steps make a score's error a sizeable share of the sum of |q·k|. The bound is exponential
/// in that error, so the oracles must then compute the sum in fp64 and not overestimate it in fp32.
constexpr bool has_coarse_products(const Setting& setting) {
  return q_error(setting) > 0 || operand_error(setting, setting.k) > 0 ||
         setting.takes(Step::descaled_kv, setting.k) || dot_epsilon(setting) > kEpsilon;
}

/// The relative error of one addition in the sums of weights times V.
constexpr double sum_epsilon(const Setting& setting) {
  const bool is_coarse =
      setting.takes(Step::fp8_weights, setting.v) && setting.takes(Step::fp8_sums, setting.v);
  return is_coarse ? kFp8SumEpsilon : kEpsilon;
}

/// The relative error of rounding a weight before it multiplies V.
constexpr double weight_roundoff(const Setting& setting) {
  const Arithmetic& arithmetic = setting.arithmetic;
  const Dtype v_type = setting.takes(Step::fp8_weights, setting.v) ? setting.v : setting.working(setting.v);
  const double cut = arithmetic.steps.has(Step::tf32) ? kTf32Cut : 0;
  const bool narrows = takes_fp32_step(setting, Step::bf16_operands, setting.q) ||
                       takes_fp32_step(setting, Step::bf16_operands, setting.v);
  return std::max({roundoff(setting.working(setting.q), arithmetic), roundoff(v_type, arithmetic),
                   cut + (narrows ? roundoff(Dtype::bf16, arithmetic) : 0)});
}

/// A kernel whose weights may be rounded to less than fp32 may also take its exponential from a cubic.
constexpr double exponential_error(const Setting& setting) {
  return weight_roundoff(setting) > kEpsilon ? kCubicExpError : 0;
}

/// The type in which partial outputs are kept under narrow_partials.
constexpr Dtype partials_type(const Setting& setting) {
  return setting.out == Dtype::fp32 ? setting.working(setting.v) : setting.out;
}

}  // namespace attnfuzz::oracle
