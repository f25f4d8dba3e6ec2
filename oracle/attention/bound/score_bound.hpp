// Bounds the error of a correct kernel's scores. See "Scores" in docs/internals/bound.md.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "oracle/answer.hpp"
#include "oracle/attention/bound/magnitudes.hpp"
#include "oracle/attention/bound/rounding.hpp"
#include "oracle/attention/setting.hpp"

namespace attnfuzz::oracle {

/// The properties of a query row that are the same for all its keys.
struct RowFacts {
  Magnitudes q;
  double scale = 1;        ///< It includes the descales of Q and K.
  double temperature = 1;  ///< The factor on the row's scores.
  double slope = 0;
  Descale descale;

  // A kernel may apply the descales before or after any rounding. These are the largest and the smallest
  // factor by which the descales that it has yet to apply can multiply an intermediate result.
  constexpr double raised() const { return std::max<double>(descale.q, 1) * std::max<double>(descale.k, 1); }
  constexpr double lowered() const { return std::min<double>(descale.q, 1) * std::min<double>(descale.k, 1); }
};

class ScoreBound {
 public:
  ATTNFUZZ_ANYWHERE ScoreBound(const Setting& setting, const RowFacts& row);

  /// Bounds the error of one score. `abs_dot` is the sum of |q·k|, and `capped` is the score after the scale
  /// and the cap. The result is infinite if a correct kernel could overflow or an operand is not finite.
  ATTNFUZZ_ANYWHERE double error(double dot, double abs_dot, double capped, const Magnitudes& k) const {
    if (cap_ <= 0) return uncapped_error(dot, abs_dot, capped, k);
    if (!is_in_range(abs_dot, k)) return kInfinity;
    return finish(through_cap(dot, capped, product_error(dot, abs_dot, k)), capped);
  }

  /// A version of error() for a call without a soft cap. It has no branch, so it vectorises.
  ATTNFUZZ_ANYWHERE double uncapped_error(double dot, double abs_dot, double score,
                                          const Magnitudes& k) const {
    const double error = finish(product_error(dot, abs_dot, k), score);
    return is_in_range(abs_dot, k) ? error : kInfinity;
  }

  /// The further error from adding a finite entry of the dense mask to `score`.
  ATTNFUZZ_ANYWHERE double bias_error(double score, double bias) const {
    if (bias == 0) return 0;
    if (!(bias < std::min(bias_limit_, quotient_limit_))) return kInfinity;
    return std::abs(bias) * per_bias_ + std::abs(score) * per_biased_ + with_bias_ +
           (-bias < quotient_limit_ ? 0 : kLostKey);
  }

  /// Removes the declared steps' relative errors from the dot product. The statistical test models those.
  void assume_fp32_products(const RowFacts& row) {
    per_half_ = scale_ * kEpsilon / 2;
    per_abs_dot_ = scale_ * scaling_error(row);
  }

 private:
  // Counts of fp32 roundings; docs/internals/bound.md itemises each.
  static constexpr double kOperandRoundings = 2;
  static constexpr double kDescaleRoundings = 2;
  static constexpr double kScaleRoundings = 4;
  static constexpr double kCapArgumentRoundings = 7;
  static constexpr double kTanhRoundings = 14;
  static constexpr double kCapResultRoundings = 3;
  static constexpr double kTemperatureRoundings = 16;
  static constexpr double kBiasRoundings = 9;

  /// The most roundings to Q's type that a score passes through under narrow_scores.
  static constexpr double kNarrowStages = 8;
  static constexpr double kApproxTanhError = 0x1p-11;

  /// A score error this large allows the key's weight to be zero, since 1 - e^-40 is 1 in fp64.
  static constexpr double kLostKey = 40;

  static constexpr double scaling_error(const RowFacts& row) {
    const bool descaled = row.descale.q != 1 || row.descale.k != 1;
    return (kOperandRoundings + (descaled ? kDescaleRoundings : 0)) * kEpsilon;
  }

  ATTNFUZZ_ANYWHERE void add_product(const Setting& setting, const RowFacts& row);
  ATTNFUZZ_ANYWHERE void add_options(const Setting& setting, const RowFacts& row);
  ATTNFUZZ_ANYWHERE void set_limits(const Setting& setting, const RowFacts& row);

  ATTNFUZZ_ANYWHERE bool is_in_range(double abs_dot, const Magnitudes& k) const {
    const bool sum_fits = abs_dot < abs_dot_limit_;
    const bool key_fits = k.largest < k_limit_;
    return sum_fits && key_fits;
  }

  ATTNFUZZ_ANYWHERE double product_error(double dot, double abs_dot, const Magnitudes& k) const {
    const int half_roundings = std::min(std::max(6 * std::min(q_nonzero_, k.nonzero) - 4, 0), dense_halves_);
    return abs_dot * (half_roundings * per_half_ + per_abs_dot_) + std::abs(dot) * per_dot_ +
           k.largest * per_k_largest_ + k.subnormal * per_k_subnormal_ + before_cap_;
  }

  ATTNFUZZ_ANYWHERE double finish(double error, double capped) const {
    return error * per_error_ + std::abs(capped) * per_capped_ + after_cap_;
  }

  /// Passes an error through the soft cap. tanh changes most when its argument moves towards zero. For a
  /// small move its slope grows by at most e^(2·move), which saves computing a second tanh.
  ATTNFUZZ_ANYWHERE double through_cap(double dot, double capped, double error) const {
    const double move = error / cap_;
    const double tanh = std::abs(capped) / cap_;
    if (move < 0x1p-6) return error * (1 - tanh * tanh) * (1 + 3 * move);
    return cap_ * (tanh - std::tanh(std::abs(dot) * scale_ / cap_ - move));
  }

  double scale_;
  double cap_;
  int q_nonzero_;
  int dense_halves_;  ///< A dense dot product's roundings, counted in halves to keep the count an integer.
  double per_half_ = 0;
  double per_abs_dot_ = 0;
  double per_dot_ = 0;
  double per_k_largest_ = 0;
  double per_k_subnormal_ = 0;
  double before_cap_ = 0;
  double per_error_ = 0;
  double per_capped_ = 0;
  double after_cap_ = 0;
  double per_bias_ = 0;
  double per_biased_ = 0;
  double with_bias_ = 0;
  double bias_limit_ = 0;
  double quotient_limit_ = 0;  ///< A bias this large may overflow when it is divided by the scale.
  double abs_dot_limit_ = 0;
  double k_limit_ = 0;
};

ATTNFUZZ_ANYWHERE ScoreBound::ScoreBound(const Setting& setting, const RowFacts& row)
    : scale_(std::abs(row.scale)),
      cap_(setting.cap),
      q_nonzero_(row.q.nonzero),
      dense_halves_(3 * setting.qk_size + 4) {
  add_product(setting, row);
  add_options(setting, row);
  set_limits(setting, row);
}

ATTNFUZZ_ANYWHERE void ScoreBound::add_product(const Setting& setting, const RowFacts& row) {
  const Arithmetic& arithmetic = setting.arithmetic;
  const Dtype q_type = setting.working(setting.q);
  const bool rounds_q = rounds_q_to_fp8(setting);
  const bool rounds_k = rounds_after_descale(setting, setting.k, row.descale.k);
  const double epsilon = dot_epsilon(setting);
  const double operands = scaling_error(row) + q_error(setting) + kv_error(setting, setting.k, row.descale.k);
  const double compound = compounding(operands + dense_halves_ * epsilon / 2);
  per_half_ = scale_ * epsilon / 2 * compound;
  per_abs_dot_ = scale_ * operands * compound;
  per_dot_ = scale_ * kScaleRoundings * kEpsilon;
  // The scale, or its quotient by the cap, may be flushed.
  per_dot_ += std::min(scale_, std::max(cap_, 1.0) * kFp32Flush * row.raised());

  const double scaled_q_underflow =
      arithmetic.steps.has(Step::scaled_q) ? underflow_error(q_type, arithmetic) : kFp32Flush;
  per_k_largest_ = scale_ * row.q.subnormal * subnormal_operand_error(setting.q, arithmetic, epsilon) +
                   row.q.nonzero * scaled_q_underflow * row.raised();
  per_k_subnormal_ = scale_ * row.q.largest * subnormal_operand_error(setting.k, arithmetic, epsilon);
  before_cap_ = 2 * kFp32Flush * row.q.nonzero * (1 + scale_ / row.lowered() + row.q.largest) * row.raised();

  // Rounding can turn any element into a subnormal number of the narrower type.
  const auto landing = [&](Dtype dtype) {
    return underflow_error(dtype, arithmetic) + subnormal_operand_error(dtype, arithmetic, epsilon);
  };
  if (rounds_q) {
    const double gain =
        arithmetic.steps.has(Step::scaled_q) ? std::max(scale_ / row.lowered(), row.raised()) : scale_;
    per_k_largest_ += gain * row.q.nonzero * landing(setting.k) * compound;
  }
  if (setting.is_q_rotated) {
    // Only in fp32 are a rotation's two products inexact, and their errors do not shrink if they cancel.
    const double products = setting.q == Dtype::fp32 ? 4 * kEpsilon * row.q.largest : 0;
    per_k_largest_ +=
        scale_ * setting.qk_size * (products + underflow_error(setting.q, arithmetic)) * compound;
  }
  if (rounds_k)
    before_cap_ += scale_ / row.descale.k * row.q.nonzero * row.q.largest * landing(q_type) * compound;
}

ATTNFUZZ_ANYWHERE void ScoreBound::add_options(const Setting& setting, const RowFacts& row) {
  const Arithmetic& arithmetic = setting.arithmetic;
  const bool narrow_scores = arithmetic.steps.has(Step::narrow_scores);
  const double narrow = narrow_scores ? roundoff(setting.working(setting.q), arithmetic) : 0;
  const double narrow_underflow = narrow_scores ? underflow_error(setting.working(setting.q), arithmetic) : 0;

  per_dot_ += scale_ * 2 * narrow;
  before_cap_ += narrow_underflow * (row.raised() + scale_ / row.lowered());
  if (cap_ > 0) {
    per_dot_ += scale_ * (kCapArgumentRoundings * kEpsilon + narrow);
    per_capped_ += kCapResultRoundings * kEpsilon + 2 * narrow;
    if (arithmetic.steps.has(Step::approx_tanh)) per_capped_ += kApproxTanhError;
    after_cap_ += cap_ * (kTanhRoundings * kEpsilon + 2 * narrow_underflow) + narrow_underflow;
  }
  if (row.temperature != 1) per_capped_ += kTemperatureRoundings * kEpsilon + 2 * narrow;
  if (row.slope != 0) per_capped_ += kEpsilon + narrow;

  const double compound = compounding(kNarrowStages * narrow + per_capped_);
  const double bias = setting.largest_bias(row.slope) * (kBiasRoundings * kEpsilon + 3 * narrow);
  per_error_ = row.temperature * compound;
  per_capped_ *= per_error_;
  after_cap_ = after_cap_ * per_error_ + (bias + 3 * narrow_underflow) * compound;

  const double compound_biased = compounding((kNarrowStages + 3) * narrow + kBiasRoundings * kEpsilon);
  per_bias_ = (kBiasRoundings * kEpsilon + 3 * narrow) * compound_biased;
  per_biased_ = (kEpsilon + narrow) * compound_biased;
  // A kernel's ALiBi may differ from the exact one by a constant as large as itself.
  with_bias_ =
      2 * setting.largest_bias(row.slope) * per_biased_ + 3 * narrow_underflow + kFp32Flush * (1 + scale_);
}

ATTNFUZZ_ANYWHERE void ScoreBound::set_limits(const Setting& setting, const RowFacts& row) {
  const double range =
      largest_finite(setting.arithmetic.steps.has(Step::bf16_operands) ? Dtype::bf16 : Dtype::fp32);
  const auto range_under = [&](Step step) {
    return std::min(
        range, largest_finite(setting.arithmetic.steps.has(step) ? setting.working(setting.q) : Dtype::fp32));
  };
  // The most that a kernel may multiply an operand or a product by, on its way to a score in base 2.
  const double gain = std::max(row.raised(), scale_ / row.lowered() * row.temperature * std::numbers::log2e *
                                                 (cap_ > 0 ? std::max(1.0, 2 / cap_) : 1));
  // Scores may use only half of the type's range, because the softmax subtracts one from another.
  const double room = range_under(Step::narrow_scores) / 2 - 2 * setting.largest_bias(row.slope);
  const bool fits_fp8 =
      is_fp8(setting.q) || !setting.takes(Step::fp8_q, setting.k) ||
      row.q.largest * (setting.arithmetic.steps.has(Step::scaled_q) ? gain : 1) <= largest_finite(setting.k);
  const bool q_fits = fits_fp8 && row.q.largest * gain <= range_under(Step::scaled_q);
  // No kernel divides by a scale of zero, and the reciprocal of a subnormal one may be infinite.
  quotient_limit_ = scale_ == 0           ? kInfinity
                    : scale_ < kFp32Flush ? 0
                                          : scale_ * largest_finite(Dtype::fp32) / 8;
  const bool slope_fits = row.slope == 0 || setting.largest_bias(row.slope) < quotient_limit_;
  const bool cap_fits = cap_ == 0 || 8 / cap_ < largest_finite(Dtype::fp32);
  abs_dot_limit_ = q_fits && slope_fits && cap_fits ? room / gain : 0;
  bias_limit_ = room / 2;
  k_limit_ = range / gain;
  if (setting.takes(Step::descaled_kv, setting.k))
    k_limit_ = std::min(k_limit_, largest_finite(setting.working(setting.k)) / row.descale.k);
}

}  // namespace attnfuzz::oracle
