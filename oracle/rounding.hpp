// The error of each kind of rounding, as both the bound and the statistical test count it.
#pragma once

#include "oracle/attention/bound/magnitudes.hpp"
#include "oracle/attention/setting.hpp"

namespace attnfuzz::oracle {

/// The relative error of one fp32 operation that rounds to nearest: ε in docs/internals/bound.md.
inline constexpr double kEpsilon = unit_roundoff(Dtype::fp32);

/// An upper bound on -ln(t / x), where t is an operand x truncated to TF32.
inline constexpr double kTf32Cut = 0x1p-10 + 0x1p-20;

/// This replaces ε when a matrix unit sums FP8 products.
inline constexpr double kFp8SumEpsilon = 0x1p-13;

/// The relative error of a cubic polynomial for the exponential. PyTorch's is off by 1.1e-4 at most, and
/// FlashAttention-4's by 8.8e-5.
inline constexpr double kCubicExpError = 0x1p-13;

/// Below this an fp32 result may be flushed to zero.
inline constexpr double kFp32Flush = smallest_normal(Dtype::fp32);

/// A kernel may let its running maximum lag until weights reach this.
inline constexpr double kLargestWeight = 0x1p8;

/// Whether a kernel may flush subnormals of `dtype` to zero. It always may for fp32 and bf16. For fp16, and
/// for e5m2, which widens to fp16, the subject must declare flush_fp16.
constexpr bool may_flush(Dtype dtype, const Arithmetic& arithmetic) {
  if (dtype == Dtype::e4m3) return false;
  return (dtype != Dtype::fp16 && dtype != Dtype::e5m2) || arithmetic.steps.has(Step::flush_fp16);
}

constexpr bool truncates(Dtype dtype, const Arithmetic& arithmetic) {
  return bytes_of(dtype) == 2 && arithmetic.steps.has(Step::truncation);
}

/// The relative error of converting a normal fp32 number to `dtype`.
constexpr double roundoff(Dtype dtype, const Arithmetic& arithmetic) {
  return unit_roundoff(dtype) * (truncates(dtype, arithmetic) ? 2 : 1);
}

/// The absolute error of rounding a number below the normal range to `dtype`.
constexpr double underflow_error(Dtype dtype, const Arithmetic& arithmetic) {
  if (may_flush(dtype, arithmetic)) return smallest_normal(dtype);
  return smallest_step(dtype) / (truncates(dtype, arithmetic) ? 1 : 2);
}

/// The error that a subnormal operand adds to a sum of products, per unit of the other operand. A matrix unit
/// that does not flush it still aligns up to 32 terms as if it were the smallest normal number.
constexpr double subnormal_operand_error(Dtype dtype, const Arithmetic& arithmetic, double sum_epsilon) {
  return smallest_normal(dtype) * (may_flush(dtype, arithmetic) ? 1 : 32 * sum_epsilon);
}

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
         (rounds_q_to_fp8(setting) ? unit_roundoff(setting.k) : 0);
}

constexpr bool rounds_after_descale(const Setting& setting, Dtype stored, double descale) {
  return setting.takes(Step::descaled_kv, stored) && descale != 1;
}

/// The relative error that the declared steps add to an element of K or V before it is multiplied.
constexpr double kv_error(const Setting& setting, Dtype stored, double descale) {
  return operand_error(setting, stored) + (rounds_after_descale(setting, stored, descale)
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

/// Turns a sum of relative errors, `total` in all, into a bound on their compound effect.
constexpr double compounding(double total) { return 1 / (1 - total); }

}  // namespace attnfuzz::oracle
