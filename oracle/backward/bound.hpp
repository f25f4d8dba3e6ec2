// Bounds the errors of a correct backward pass. See docs/internals/backward-bound.md for the symbols.
#pragma once

#include "oracle/backward/head.hpp"

namespace attnfuzz::oracle::backward {

/// An fp32 sum cannot overflow, in any order, if its magnitudes add up to less than this.
inline constexpr double kLargestSum = largest_finite(Dtype::fp32) / 4;

/// The relative error of an fp32 sum of `length` terms in any order, of which at most `nonzero` are not zero,
/// and of the scaling that follows it.
ATTNFUZZ_ANYWHERE double summing_error(double length, double nonzero) {
  return std::expm1((std::min(1.75 * length, 4 * nonzero) + 8) * kEpsilon);
}

/// The relative error of rounding a weight or a dS before it is multiplied, with the other operand's.
constexpr double operands_error(const Setting& setting) {
  return (1 + weight_roundoff(setting)) * (1 + operand_error(setting, setting.q)) - 1;
}

/// How many times a sum over `length` terms may be rounded to the tensor's type before its last rounding.
/// `heads` is the number of query heads whose results are added.
ATTNFUZZ_ANYWHERE double early_roundings(const Setting& setting, double length, int heads) {
  const Arithmetic& arithmetic = setting.arithmetic;
  double count = heads > 1 ? 1 : 0;
  if (arithmetic.steps.has(Step::narrow_partials))
    count += std::ceil(length / std::max(arithmetic.keys_per_partial, 1)) + heads;
  // One rounding is of the scaled operand, and one of the sum before it is scaled.
  if (arithmetic.steps.has(Step::scaled_q) || arithmetic.steps.has(Step::narrow_scores)) count += 2;
  return count;
}

/// The factor by which everything after the rounding of a weight or a dS can grow a term of a gradient.
ATTNFUZZ_ANYWHERE double growth_in_sum(const Setting& setting, double length, double nonzero, int heads) {
  const double unit = std::max(roundoff(setting.out, setting.arithmetic),
                               setting.arithmetic.steps.has(Step::tf32) ? kTf32Cut : 0);
  return (1 + summing_error(length, nonzero)) * std::exp(early_roundings(setting, length, heads) * unit);
}

/// The sums over a row's keys and columns from which the error of δ follows.
struct DeltaSums {
  double delta = 0;        ///< Σ p·dP, which is dO·O
  double shared = 0;       ///< Σ g·|dP|
  double squares = 0;      ///< Σ (g·dP)²
  double of_dp = 0;        ///< Σ p·|dP|
  double of_products = 0;  ///< Σ (p + g)·Σ|dO·v|
  double of_out = 0;       ///< Σ |dO|·(|O| + its bound)
  double of_dout = 0;      ///< Σ |dO| over the columns in which O can be nonzero
};

/// The exact value of one term of a sum, and the largest magnitude that it can have in a correct kernel.
struct Term {
  double value = 0;
  double most = 0;  ///< This leaves out the row's common factor e^L, and `lost`.
  double lost = 0;  ///< The further absolute error from underflow.

  /// The term's error once its sum has grown it by `growth`, for a common factor of at most `common`.
  ATTNFUZZ_ANYWHERE double error(double common, double growth) const {
    return std::max((common * most + lost) * growth - std::abs(value), 0.0);
  }
};

struct KeyTerms {
  Term weight;
  Term ds;                  ///< The gradient of the score, and so of the mask.
  Term dx;                  ///< The gradient of the dot product q·k.
  double dx_per_delta = 0;  ///< How much dX changes with δ.
  double reach = 0;         ///< The largest magnitude of dX, with or without any part of the scale.
  bool fits = true;         ///< No number that a kernel may round to the input type can overflow.
};

/// Bounds the terms that one row adds to the gradients.
class GradientBound {
 public:
  /// `forward` must have all the row's keys.
  ATTNFUZZ_ANYWHERE GradientBound(const Head& head, const RowPlan& row, const Softmax& softmax,
                                  const RowBound& forward, const DeltaSums& sums);

  ATTNFUZZ_ANYWHERE double lse_error() const { return lse_error_; }
  ATTNFUZZ_ANYWHERE double delta_error() const { return delta_error_; }
  ATTNFUZZ_ANYWHERE double common_factor() const { return common_; }

  /// `slope` is the cap's derivative, and `dp_magnitude` the sum of |dO·v|.
  ATTNFUZZ_ANYWHERE KeyTerms key(double weight, double score, double score_error, double dp,
                                 double dp_magnitude, double slope, double slope_error,
                                 const Magnitudes& v) const {
    const double high = highest(weight, score, score_error);
    const double lost_weight = std::min(high * common_, weight_underflow_);
    const double rounded = high * (1 + roundoff_) + lost_weight;

    const double difference = dp - delta_;
    const double dp_error = dp_magnitude * per_dp_magnitude_ + v.largest * per_v_largest_ +
                            v.subnormal * per_v_subnormal_ + (dp_magnitude > 0 ? dp_flush_ : 0);
    const double most = std::abs(difference) + delta_error_ + dp_error + 2 * kEpsilon * std::abs(dp);
    const double largest_dp = std::abs(dp) + dp_error;
    const double with_rounded_dp = most + largest_dp * roundoff_ + std::min(largest_dp, underflow_);
    // A fused kernel may use the rounded weight here, and an unfused one the rounded dP. Eager code does
    // both.
    const double ds =
        (is_narrow_ ? rounded * with_rounded_dp
                    : std::max(rounded * most, high * with_rounded_dp + std::min(high, +kFp32Flush) * most)) *
        ds_growth_;
    const double dx = ds * (slope + slope_error) * gain_ * (1 + operands_);
    const double reach = ds * (slope + slope_error) * common_ * most_prescale_;
    const bool fits = reach < limit_ && high * common_ < kLargestWeight;
    if (high == 0) return {.fits = fits};
    return {{weight, high * (1 + operands_), lost_weight},
            {weight * difference, ds * (1 + roundoff_), std::min(ds * common_, underflow_)},
            {weight * difference * slope * signed_gain_, dx, std::min(dx * common_, dx_underflow_)},
            weight * slope * gain_,
            reach,
            fits};
  }

  /// The row's term of the sink's gradient.
  ATTNFUZZ_ANYWHERE Term sink(double logit, double logit_error) const {
    const double weight = std::exp(logit - lse_);
    const double high = highest(weight, logit, logit_error) * (is_narrow_ ? 1 + roundoff_ : 1);
    const double most = std::abs(delta_) + delta_error_;
    return {high == 0 ? 0 : -weight * delta_, high * most * ds_growth_, std::min(high, +kFp32Flush) * most};
  }

 private:
  /// The most roundings to Q's type that dS passes through under narrow_scores, besides the usual one.
  static constexpr double kNarrowStages = 6;
  static constexpr double kProductRoundings = 8;
  /// The statistical test takes a sum of errors with random signs to stay within this many times their norm.
  static constexpr double kDeviations = 6;

  /// The largest weight that a kernel can recompute from the score, apart from the common factor.
  ATTNFUZZ_ANYWHERE double highest(double weight, double score, double score_error) const {
    const double error = score_error + std::abs(lse_ - score) * per_gap_ + per_row_;
    if (score - lse_ + error < kNegligibleLogWeight) return 0;
    return error < 0x1p-4 ? weight * (1 + error * (1 + error)) : std::exp(score - lse_ + error);
  }

  double lse_;
  double lse_error_;
  double common_;
  double per_gap_;
  double per_row_;
  double roundoff_;
  double operands_;
  double underflow_;
  double weight_underflow_;
  bool is_narrow_;
  double signed_gain_;
  double gain_;
  double limit_;
  double delta_;
  double delta_error_ = 0;
  double per_dp_magnitude_ = 0;
  double per_v_largest_ = 0;
  double per_v_subnormal_ = 0;
  double dp_flush_ = 0;
  double ds_growth_ = 0;
  double most_prescale_ = 0;
  double dx_underflow_ = 0;
};

ATTNFUZZ_ANYWHERE GradientBound::GradientBound(const Head& head, const RowPlan& row, const Softmax& softmax,
                                               const RowBound& forward, const DeltaSums& sums)
    : lse_(softmax.max + softmax.log_sum),
      lse_error_(forward.natural_lse_error()),
      common_(std::exp(lse_error_)),
      per_gap_(forward.error_per_gap()),
      per_row_(forward.softmax_error(head.setting, row.slope) + exponential_error(head.setting)),
      roundoff_(weight_roundoff(head.setting)),
      operands_(operands_error(head.setting)),
      underflow_(underflow_error(head.setting.q, head.setting.arithmetic) +
                 subnormal_operand_error(head.setting.q, head.setting.arithmetic, kEpsilon)),
      weight_underflow_(forward.weight_underflow()),
      is_narrow_(head.setting.arithmetic.steps.has(Step::narrow_scores)),
      signed_gain_(head.scale * row.temperature),
      gain_(std::abs(signed_gain_)),
      limit_(largest_finite(head.setting.q)),
      delta_(sums.delta - row.dlse) {
  const Setting& setting = head.setting;
  const double subnormal = subnormal_operand_error(setting.q, setting.arithmetic, kEpsilon);
  const double dot = std::expm1((1.5 * head.v_size + 4) * kEpsilon);
  per_dp_magnitude_ = (1 + dot) * std::exp(2 * operand_error(setting, setting.v)) - 1;
  per_v_largest_ = row.dout.subnormal * subnormal;
  per_v_subnormal_ = row.dout.largest * subnormal;
  dp_flush_ = 2 * head.v_size * kFp32Flush;

  const KeySums& keys = forward.sums();
  const double narrow = is_narrow_ ? roundoff_ : 0;
  const double out_roundoff = roundoff(setting.out, setting.arithmetic);
  double shared = sums.shared;
  double in_columns = sums.of_products;
  if (head.sums == Sums::statistical) {
    shared = std::min(shared, kDeviations * std::sqrt(sums.squares) + std::abs(sums.delta) * keys.gained);
    in_columns = std::min(in_columns, kDeviations * sums.of_out);
  }
  const double unrounded = shared + std::abs(sums.delta) * keys.gained + narrow * sums.of_dp +
                           forward.column_error() * in_columns + per_dp_magnitude_ * sums.of_products;
  const double underflows = sums.of_dout * (forward.output_underflow() * (1 + keys.gained) + subnormal) +
                            (sums.of_dout > 0 ? dp_flush_ + underflow_ : 0) + keys.v * per_v_largest_;
  delta_error_ = (unrounded + underflows) / keys.kept + (out_roundoff + narrow + dot) * sums.of_out;
  // A kernel may start the sum of dP from -δ, and it adds dLSE in base 2.
  delta_error_ += dot * (std::abs(delta_) + delta_error_) + 4 * kEpsilon * std::abs(row.dlse);

  ds_growth_ = std::exp(kProductRoundings * kEpsilon + kNarrowStages * narrow);
  const double cap = setting.cap > 0 ? setting.cap : 1;
  // A subnormal scale, or its quotient by the cap, may be flushed, so the error can be the whole term.
  if (std::abs(head.scale) < 2 * kFp32Flush * std::max(cap, 1.0)) gain_ *= 2;
  // Before it rounds dS, a kernel may multiply it by any part of the scale, or by the scale over the cap.
  most_prescale_ =
      std::max({1.0, row.temperature, gain_, gain_ / cap, is_narrow_ ? cap : 1}) * std::numbers::log2e;
  dx_underflow_ = underflow_ * std::max({1.0, gain_, cap}) * (is_narrow_ ? kNarrowStages : 1);
}

}  // namespace attnfuzz::oracle::backward
