// What single roundings cost, as both halves of the bound count them.
#pragma once

#include "oracle/magnitudes.hpp"
#include "problem/semantics.hpp"

namespace attnfuzz::oracle {

/// The relative error of one fp32 operation that rounds to nearest: ε in docs/bound.md.
inline constexpr double kEpsilon = unit_roundoff(Dtype::fp32);

/// The logarithm of the most that cutting an operand to TF32 can shrink it, rounded up.
inline constexpr double kTf32Cut = 0x1p-10 + 0x1p-20;

/// What takes the place of ε in a matrix unit's sums of FP8 products.
inline constexpr double kFp8SumEpsilon = 0x1p-13;

/// Below this an fp32 result may be flushed to zero.
inline constexpr double kFp32Flush = smallest_normal(Dtype::fp32);

/// A kernel may let its running maximum lag until weights reach this.
inline constexpr double kLargestWeight = 0x1p8;

/// Subnormals of the wider ranges may always be flushed. Those of fp16, and of e5m2, which widens to them,
/// only if the subject says so.
constexpr bool may_flush(Dtype dtype, const Arithmetic& arithmetic) {
  if (dtype == Dtype::e4m3) return false;
  return (dtype != Dtype::fp16 && dtype != Dtype::e5m2) || arithmetic.steps.has(Step::flush_fp16);
}

/// The absolute error of rounding a number below the normal range to `dtype`.
constexpr double underflow_error(Dtype dtype, const Arithmetic& arithmetic) {
  return may_flush(dtype, arithmetic) ? smallest_normal(dtype) : smallest_step(dtype) / 2;
}

/// What a subnormal operand costs a sum of products, per unit of the other operand. A matrix unit that keeps
/// it still aligns up to 32 terms as if it were the smallest normal number.
constexpr double subnormal_operand_error(Dtype dtype, const Arithmetic& arithmetic, double sum_epsilon) {
  return smallest_normal(dtype) * (may_flush(dtype, arithmetic) ? 1 : 32 * sum_epsilon);
}

/// The relative error of a Q that is scaled and rounded before the product, if it is.
constexpr double scaled_q_error(const Arithmetic& arithmetic, Dtype dtype) {
  if (!arithmetic.steps.has(Step::scaled_q)) return 0;
  return std::max(unit_roundoff(dtype), arithmetic.steps.has(Step::tf32) ? kTf32Cut : 0);
}

/// FP8 may be widened to fp32, and scaled there.
constexpr double tf32_error(const Arithmetic& arithmetic, Dtype dtype) {
  return arithmetic.steps.has(Step::tf32) && (dtype == Dtype::fp32 || is_fp8(dtype)) ? kTf32Cut : 0;
}

/// Turns a sum of relative errors, `total` in all, into a bound on their compound effect.
constexpr double compounding(double total) { return 1 / (1 - total); }

}  // namespace attnfuzz::oracle
