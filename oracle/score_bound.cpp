#include "oracle/score_bound.hpp"

#include <numbers>

namespace attnfuzz::oracle {
namespace {

// Counts of fp32 roundings; docs/bound.md itemises each.
constexpr double kOperandRoundings = 2;
constexpr double kScaleRoundings = 4;
constexpr double kCapArgumentRoundings = 7;
constexpr double kTanhRoundings = 14;
constexpr double kCapResultRoundings = 3;
constexpr double kTemperatureRoundings = 16;
constexpr double kBiasRoundings = 9;

/// The most roundings to Q's type that a score passes through under narrow_scores.
constexpr double kNarrowStages = 8;
constexpr double kApproxTanhError = 0x1p-11;

/// The relative error of a Q that is scaled and rounded before the product, if it is.
double scaled_q_error(const Arithmetic& arithmetic, Dtype dtype) {
  if (!arithmetic.steps.has(Step::scaled_q)) return 0;
  return std::max(unit_roundoff(dtype), arithmetic.steps.has(Step::tf32) ? kTf32Cut : 0);
}

double tf32_error(const Arithmetic& arithmetic, Dtype dtype) {
  return arithmetic.steps.has(Step::tf32) && dtype == Dtype::fp32 ? kTf32Cut : 0;
}

}  // namespace

ScoreBound::ScoreBound(const Semantics& semantics, const RequestInputs& request, const RowFacts& row)
    : scale_(std::abs(row.scale)),
      cap_(semantics.options.softcap),
      q_nonzero_(row.q.nonzero),
      dense_roundings_(1.5 * semantics.heads.qk_size + 2),
      per_rounding_(scale_ * kEpsilon) {
  add_product(semantics, request, row);
  add_options(semantics, request, row);
  set_limits(semantics, request, row);
}

void ScoreBound::add_product(const Semantics& semantics, const RequestInputs& request, const RowFacts& row) {
  const Arithmetic& arithmetic = semantics.arithmetic;
  const double operands = kOperandRoundings * kEpsilon + scaled_q_error(arithmetic, request.q.dtype) +
                          tf32_error(arithmetic, request.q.dtype) + tf32_error(arithmetic, request.k.dtype);
  const double compound = compounding(operands + dense_roundings_ * kEpsilon);
  per_rounding_ *= compound;
  per_abs_dot_ = scale_ * operands * compound;
  per_dot_ = scale_ * kScaleRoundings * kEpsilon;
  // The scale, or its quotient by the cap, may be flushed.
  per_dot_ += std::min(scale_, std::max(cap_, 1.0) * kFp32Flush);

  const double scaled_q_underflow =
      arithmetic.steps.has(Step::scaled_q) ? underflow_error(request.q.dtype, arithmetic) : kFp32Flush;
  per_k_largest_ = scale_ * row.q.subnormal * subnormal_operand_error(request.q.dtype, arithmetic) +
                   row.q.nonzero * scaled_q_underflow;
  per_k_subnormal_ = scale_ * row.q.largest * subnormal_operand_error(request.k.dtype, arithmetic);
  before_cap_ = 2 * kFp32Flush * row.q.nonzero * (1 + scale_ + row.q.largest);
}

void ScoreBound::add_options(const Semantics& semantics, const RequestInputs& request, const RowFacts& row) {
  const Arithmetic& arithmetic = semantics.arithmetic;
  const bool narrow_scores = arithmetic.steps.has(Step::narrow_scores);
  const double narrow = narrow_scores ? unit_roundoff(request.q.dtype) : 0;
  const double narrow_underflow = narrow_scores ? underflow_error(request.q.dtype, arithmetic) : 0;

  per_dot_ += scale_ * 2 * narrow;
  before_cap_ += narrow_underflow * (1 + scale_);
  if (cap_ > 0) {
    per_dot_ += scale_ * (kCapArgumentRoundings * kEpsilon + narrow);
    per_capped_ += kCapResultRoundings * kEpsilon + 2 * narrow;
    if (arithmetic.steps.has(Step::approx_tanh)) per_capped_ += kApproxTanhError;
    after_cap_ += cap_ * (kTanhRoundings * kEpsilon + 2 * narrow_underflow) + narrow_underflow;
  }
  if (row.temperature != 1) per_capped_ += kTemperatureRoundings * kEpsilon + 2 * narrow;
  if (row.slope != 0) per_capped_ += kEpsilon + narrow;

  const double compound = compounding(kNarrowStages * narrow + per_capped_);
  const double bias = largest_bias(request, row.slope) * (kBiasRoundings * kEpsilon + 3 * narrow);
  per_error_ = row.temperature * compound;
  per_capped_ *= per_error_;
  after_cap_ = after_cap_ * per_error_ + (bias + 3 * narrow_underflow) * compound;

  const double compound_biased = compounding((kNarrowStages + 3) * narrow + kBiasRoundings * kEpsilon);
  per_bias_ = (kBiasRoundings * kEpsilon + 3 * narrow) * compound_biased;
  per_biased_ = (kEpsilon + narrow) * compound_biased;
  // A kernel's ALiBi may differ from the exact one by a constant as large as itself.
  with_bias_ =
      2 * largest_bias(request, row.slope) * per_biased_ + 3 * narrow_underflow + kFp32Flush * (1 + scale_);
}

void ScoreBound::set_limits(const Semantics& semantics, const RequestInputs& request, const RowFacts& row) {
  const auto range_under = [&](Step step) {
    return largest_finite(semantics.arithmetic.steps.has(step) ? request.q.dtype : Dtype::fp32);
  };
  // The most that a kernel may multiply an operand or a product by, on its way to a score in base 2.
  const double gain = std::max(
      1.0, scale_ * row.temperature * std::numbers::log2e * (cap_ > 0 ? std::max(1.0, 2 / cap_) : 1));
  // Half of the range, since two scores are subtracted.
  const double room = range_under(Step::narrow_scores) / 2 - 2 * largest_bias(request, row.slope);
  const bool q_fits = row.q.largest * gain <= range_under(Step::scaled_q);
  // No kernel divides by a scale of zero, and the reciprocal of a subnormal one may be infinite.
  quotient_limit_ = scale_ == 0           ? kInfinity
                    : scale_ < kFp32Flush ? 0
                                          : scale_ * largest_finite(Dtype::fp32) / 8;
  const bool slope_fits = row.slope == 0 || largest_bias(request, row.slope) < quotient_limit_;
  const bool cap_fits = cap_ == 0 || 8 / cap_ < largest_finite(Dtype::fp32);
  abs_dot_limit_ = q_fits && slope_fits && cap_fits ? room / gain : 0;
  bias_limit_ = room / 2;
  k_limit_ = largest_finite(Dtype::fp32) / gain;
}

}  // namespace attnfuzz::oracle
