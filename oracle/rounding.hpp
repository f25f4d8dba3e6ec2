// The error of each kind of rounding, as both the bound and the statistical test count it.
#pragma once

#include "problem/arithmetic.hpp"
#include "problem/tensor/dtype.hpp"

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

/// Turns a sum of relative errors, `total` in all, into a bound on their compound effect.
constexpr double compounding(double total) { return 1 / (1 - total); }

}  // namespace attnfuzz::oracle
