// The types and sizes that the bound needs for one request, as plain data that can be copied to a GPU.
#pragma once

#include <algorithm>
#include <cmath>

#include "oracle/attention/inputs.hpp"
#include "support/anywhere.hpp"

namespace attnfuzz::oracle {

struct Setting {
  Arithmetic arithmetic;
  Conventions conventions;
  Dtype q = Dtype::fp32;
  Dtype k = Dtype::fp32;
  Dtype v = Dtype::fp32;
  Dtype out = Dtype::fp32;
  int qk_size = 0;
  double cap = 0;
  double longest = 0;      ///< The larger of q_len and kv_len.
  bool is_scaled = false;  ///< K and V are codes times scales, which the oracle has multiplied out in fp32.
  ScaledV scaled_v;
  bool is_q_rotated = false;

  /// The type in which a kernel computes on a `stored` tensor. FP8 widens to Q's type, or else to 16 bits.
  constexpr Dtype working(Dtype stored) const {
    if (is_scaled) return q;
    if (!is_fp8(stored)) return stored;
    return !is_fp8(q) ? q : out == Dtype::fp16 ? out : Dtype::bf16;
  }
  /// Whether `step`, which is one of kFp8Steps, is declared and applies because `operand` is FP8 or scaled.
  constexpr bool takes(Step step, Dtype operand) const {
    return (is_fp8(operand) || (is_scaled && step == Step::descaled_kv)) && arithmetic.steps.has(step);
  }

  /// The largest ALiBi bias in any of the forms that kernels add.
  ATTNFUZZ_ANYWHERE double largest_bias(double slope) const { return std::abs(slope) * longest; }
};

inline Setting setting_of(const Semantics& semantics, const RequestInputs& request) {
  return {.arithmetic = semantics.arithmetic,
          .conventions = semantics.conventions,
          .q = request.q.dtype,
          .k = request.k.dtype,
          .v = request.v.dtype,
          .out = semantics.out_dtype,
          .qk_size = semantics.heads.qk_size,
          .cap = semantics.options.softcap,
          .longest = static_cast<double>(std::max(request.q_len, request.kv_len)),
          .is_scaled = semantics.scaled.has_value(),
          .scaled_v = semantics.scaled.value_or(ScaledV{}),
          .is_q_rotated = semantics.is_q_rotated};
}

}  // namespace attnfuzz::oracle
