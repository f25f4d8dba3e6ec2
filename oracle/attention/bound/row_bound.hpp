// Turns a row's score errors into bounds on its output and log-sum-exp. See "Weights" in
// docs/internals/bound.md.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "oracle/answer.hpp"
#include "oracle/attention/bound/rounding.hpp"
#include "oracle/attention/setting.hpp"

namespace attnfuzz::oracle {

/// A weight below e to this power is zero in any kernel, and too small to matter even with the largest V.
inline constexpr double kNegligibleLogWeight = -400;

/// A row's exact softmax, the sink included.
struct Softmax {
  std::int64_t keys = 0;  ///< The number of keys from the first visible one to the last.
  double max = 0;
  double log_sum = 0;  ///< The log-sum-exp minus `max`.
};

/// What a row's bound adds up over its keys.
struct KeySums {
  double gained = 0;  ///< The largest possible error of the normalised denominator, which is exactly 1.
  double kept = 0;    ///< The smallest possible value of that denominator.
  double v = 0;       ///< The sum of each key's largest |v|.

  constexpr KeySums& operator+=(const KeySums& other) {
    gained += other.gained;
    kept += other.kept;
    v += other.v;
    return *this;
  }
};

/// The error bound of one row. Add every visible key and the sink before calling output() or lse().
class RowBound {
 public:
  ATTNFUZZ_ANYWHERE RowBound(const Setting& setting, double slope, double v_descale, const Softmax& softmax);

  /// Adds a key whose score is `gap` below the maximum, and returns its weight's error in the numerator.
  ATTNFUZZ_ANYWHERE double add_key(double weight, double gap, double score_error, const Magnitudes& v) {
    sums_.v += v.largest;
    return in_numerator(weight, add_weight(weight, gap, score_error));
  }

  /// Whether a key can take the fast path: its error is small, and is not the negative mark of a hidden key.
  ATTNFUZZ_ANYWHERE bool is_ordinary(double score, double score_error) const {
    const bool is_small = log_error(max_ - score, score_error) < kSmallError;
    const bool is_negative = score_error < 0;
    return is_small && !is_negative;
  }

  /// A version of add_key without branches, for an ordinary key.
  ATTNFUZZ_ANYWHERE double add_ordinary_key(double weight, double gap, double score_error, float v_largest) {
    const Drift drift = ordinary_drift(weight, gap, score_error);
    sums_ += {drift.gained, drift.kept, v_largest};
    return in_numerator(weight, drift.gained);
  }

  /// add_ordinary_run adds this many keys at once. It overwrites `scores` with `weights`, and `errors` with
  /// the results of add_key. If any key is not ordinary, it changes nothing and returns false.
  static constexpr int kRun = 64;
  bool add_ordinary_run(const double* __restrict weights, double* __restrict scores,
                        double* __restrict errors, const Magnitudes* v) {
    const RowBound row = *this;
    std::int64_t unusual = 0;
    for (int n = 0; n < kRun; ++n) unusual += row.is_ordinary(scores[n], errors[n]) ? 0 : 1;
    if (unusual > 0) return false;
    std::array<std::array<double, kRun>, 3> terms;
    for (int n = 0; n < kRun; ++n) {
      const Drift drift = row.ordinary_drift(weights[n], row.max_ - scores[n], errors[n]);
      terms[0][n] = drift.gained;
      terms[1][n] = drift.kept;
      terms[2][n] = v[n].largest;
      scores[n] = weights[n];
      errors[n] = row.in_numerator(weights[n], terms[0][n]);
    }
    for (auto& sums : terms) {
#ifndef __CUDACC__
#pragma GCC unroll 6
#endif
      for (int half = kRun / 2; half > 0; half /= 2) {
        for (int n = 0; n < half; ++n) sums[n] += sums[n + half];
      }
    }
    sums_ += {terms[0][0], terms[1][0], terms[2][0]};
    return true;
  }

  ATTNFUZZ_ANYWHERE void add_sink(double weight, double sink);

  /// To split a row's keys over threads, give each thread a copy of a new bound, and then add up their sums.
  constexpr const KeySums& sums() const { return sums_; }
  constexpr void add(const KeySums& sums) { sums_ += sums; }

  /// `spread` is the sum over the keys of what add_key returned times |v| in this column. Both arguments
  /// include V's descale.
  ATTNFUZZ_ANYWHERE Element output(double value, double spread) const {
    if (!bounded()) return {value, kInfinity, false};
    if (spread == 0) return {value, kOnlyZero, true};
    const double unrounded =
        (spread + std::abs(value) * sums_.gained + floor_ * (1 + sums_.gained)) / sums_.kept;
    const double largest = std::abs(value) + unrounded;
    if (!(largest <= out_limit_)) return {value, kInfinity, false};
    const double bound = unrounded + std::max(largest * out_roundoff_, out_underflow_);
    return {value, bound, bound < std::abs(value)};
  }

  /// `value` must already follow the subject's conventions for the base and the ALiBi shift.
  ATTNFUZZ_ANYWHERE Element lse(double value) const;

  ATTNFUZZ_ANYWHERE double largest_weight() const { return std::exp(-log_sum_); }

  // The statistical test shares these terms of the bound.
  /// The error that fp32 maxima, logarithms and divisions add to the logarithm of each weight.
  ATTNFUZZ_ANYWHERE double softmax_error(const Setting& setting, double slope) const {
    return kEpsilon * (kMaximumRoundings * (std::abs(max_) + setting.largest_bias(slope)) +
                       kLogSumRoundings * std::log(keys_ + 1) + kFixedRoundings);
  }
  /// The further error of that logarithm, for each unit by which the score lies below the maximum.
  constexpr double error_per_gap() const { return per_gap_; }
  constexpr double sink_error(double sink) const { return per_sink_ * (sink < 0 ? -sink : sink); }
  /// The absolute errors that underflow can cause in a weight and in an output element.
  constexpr double weight_underflow() const { return weight_underflow_; }
  constexpr double output_underflow() const { return floor_ + out_underflow_; }

  // The bound of the gradients shares these.
  /// The bound of the log-sum-exp in base e.
  ATTNFUZZ_ANYWHERE double natural_lse_error() const { return lse(0).bound / lse_unit_; }
  /// The part of a term's relative error that may differ between the output's columns.
  ATTNFUZZ_ANYWHERE double column_error() const {
    return std::exp((kSerialRoundingsPerKey * keys_ + kFixedRoundings) * kEpsilon) * (1 + numerator_only_) -
           1;
  }

 private:
  // Counts of fp32 roundings; docs/internals/bound.md itemises each.
  static constexpr double kMaximumRoundings = 8;
  static constexpr double kGapRoundings = 16;
  static constexpr double kLogSumRoundings = 20;
  static constexpr double kFixedRoundings = 44;
  static constexpr double kDescaleRoundings = 2;
  static constexpr double kSinkRoundings = 2;
  static constexpr double kRescaleDrift = 1.25;
  static constexpr double kTiledRoundingsPerKey = 1.5 + (1 + kRescaleDrift) / 4;
  static constexpr double kSerialRoundingsPerKey = 2 + kRescaleDrift;

  /// Covers the oracle's own error: it rounds no more often than a kernel may, each time by 2^-29 as much.
  static constexpr double kOwnError = 1 + 0x1p-27;

  /// This bound is below the smallest step of every output type, so only an exact zero passes.
  static constexpr double kOnlyZero = smallest_step(Dtype::fp32) / 2;
  /// If weights can grow by this factor on top of a lagging maximum, they can overflow fp16.
  static constexpr double kLargestGain = 0x1p7;
  static constexpr double kSmallError = 0x1p-4;

  ATTNFUZZ_ANYWHERE bool bounded() const {
    return sums_.gained < kLargestGain && sums_.kept > 0 && sums_.v <= v_sum_limit_;
  }

  /// The largest error of one weight, and its smallest possible value.
  struct Drift {
    double gained = 0;
    double kept = 0;
  };

  ATTNFUZZ_ANYWHERE double log_error(double gap, double score_error) const {
    return score_error + gap * per_gap_ + per_row_;
  }

  ATTNFUZZ_ANYWHERE Drift with_underflow(double weight, double gain, double least) const {
    const double most_lost = std::min(weight + gain, weight_underflow_);
    const double lost = least < weight_normal_ ? most_lost : 0;
    return {gain + lost, std::max(least - lost, 0.0)};
  }

  /// For d below kSmallError, these polynomials bound e^d - 1 from above and e^-d from below.
  ATTNFUZZ_ANYWHERE Drift small_drift(double weight, double d) const {
    return with_underflow(weight, weight * d * (1 + d * (0.5 + 0.2 * d)), weight * (1 - d));
  }

  ATTNFUZZ_ANYWHERE Drift ordinary_drift(double weight, double gap, double score_error) const {
    const double d = log_error(gap, score_error);
    const Drift drift = small_drift(weight, d);
    const bool negligible = d - gap - log_sum_ < kNegligibleLogWeight;
    return {negligible ? 0 : drift.gained, negligible ? 0 : drift.kept};
  }

  ATTNFUZZ_ANYWHERE double in_numerator(double weight, double error) const {
    const double whole = error + (weight + error) * numerator_only_;
    return error == 0 ? 0 : whole;
  }

  ATTNFUZZ_ANYWHERE double add_weight(double weight, double gap, double score_error) {
    const double d = log_error(gap, score_error);
    const double log_most = d - gap - log_sum_;
    if (log_most < kNegligibleLogWeight) return 0;
    const Drift drift = d < kSmallError
                            ? small_drift(weight, d)
                            : with_underflow(weight, std::exp(log_most) - weight, weight * std::exp(-d));
    sums_.gained += drift.gained;
    sums_.kept += drift.kept;
    return drift.gained;
  }

  ATTNFUZZ_ANYWHERE void count_weight_errors(const Setting& setting, double slope);
  ATTNFUZZ_ANYWHERE void count_numerator_errors(const Setting& setting, double v_descale);

  double keys_;
  double max_;
  double log_sum_;
  double lse_unit_;
  double out_roundoff_;
  double out_underflow_;
  double out_limit_;
  double per_row_ = 0;
  double per_gap_ = 0;
  double per_sink_ = 0;
  double weight_normal_ = 0;
  double weight_underflow_ = 0;
  double numerator_only_ = 0;
  double floor_ = 0;
  double v_sum_limit_ = 0;

  KeySums sums_;
};

ATTNFUZZ_ANYWHERE RowBound::RowBound(const Setting& setting, double slope, double v_descale,
                                     const Softmax& softmax)
    : keys_(static_cast<double>(softmax.keys)),
      max_(softmax.max),
      log_sum_(softmax.log_sum),
      lse_unit_(setting.conventions.lse_base == LseBase::two ? std::numbers::log2e : 1),
      out_roundoff_(roundoff(setting.out, setting.arithmetic)),
      out_underflow_(underflow_error(setting.out, setting.arithmetic)),
      out_limit_(largest_finite(setting.out)) {
  count_weight_errors(setting, slope);
  count_numerator_errors(setting, v_descale);
}

ATTNFUZZ_ANYWHERE void RowBound::count_weight_errors(const Setting& setting, double slope) {
  const Arithmetic& arithmetic = setting.arithmetic;
  const Dtype q_type = setting.working(setting.q);
  const Dtype v_type = setting.working(setting.v);
  const bool in_fp8 = setting.takes(Step::fp8_weights, setting.v);
  // Truncation loses at most a share t of the remaining sum, so it divides a sum by at most 1 + t.
  const double coarse =
      sum_epsilon(setting) > kEpsilon
          ? std::log1p((1.5 * keys_ + 5) * kFp8SumEpsilon * compounding(64 * kFp8SumEpsilon))
          : 0;
  const double sums = std::max(weight_roundoff(setting) + coarse + kTiledRoundingsPerKey * keys_ * kEpsilon,
                               kSerialRoundingsPerKey * keys_ * kEpsilon);
  per_row_ = (sums + exponential_error(setting) + softmax_error(setting, slope)) * kOwnError;

  const double narrow = arithmetic.steps.has(Step::narrow_scores) ? roundoff(q_type, arithmetic) : 0;
  per_gap_ = kGapRoundings * kEpsilon + narrow;
  per_sink_ = kSinkRoundings * kEpsilon + narrow;

  // Flushing a rescaling factor also zeroes weights that a lagging maximum had raised to kLargestWeight.
  const bool fp16 = q_type == Dtype::fp16 || v_type == Dtype::fp16;
  weight_normal_ = fp16 ? smallest_normal(Dtype::fp16) : kLargestWeight * kFp32Flush;
  weight_underflow_ = fp16 ? underflow_error(Dtype::fp16, arithmetic) +
                                 (may_flush(Dtype::fp16, arithmetic) ? 0 : 32 * kEpsilon * weight_normal_)
                           : weight_normal_;
  // A kernel may multiply a weight by its key's scale of V before it rounds the weight.
  weight_normal_ /= setting.scaled_v.least_scale;
  weight_underflow_ /= setting.scaled_v.least_scale;
  if (!in_fp8) return;
  // FP8 weights are rounded before they are normalised, when they are at least e^(score - maximum).
  const double share = std::exp(-log_sum_);
  weight_normal_ = std::max(weight_normal_, smallest_normal(setting.v) * share);
  weight_underflow_ = std::max(
      weight_underflow_, share * (underflow_error(setting.v, arithmetic) +
                                  subnormal_operand_error(setting.v, arithmetic, sum_epsilon(setting))));
}

ATTNFUZZ_ANYWHERE void RowBound::count_numerator_errors(const Setting& setting, double v_descale) {
  const Arithmetic& arithmetic = setting.arithmetic;
  const Dtype v_type = setting.working(setting.v);
  // A kernel may apply the descale before or after any rounding, so take the worse case.
  const double raised = std::max(v_descale, 1.0);
  double relative =
      kv_error(setting, setting.v, v_descale) + (v_descale != 1 ? kDescaleRoundings * kEpsilon : 0);
  floor_ = subnormal_operand_error(setting.v, arithmetic, sum_epsilon(setting)) * v_descale +
           (kSerialRoundingsPerKey * keys_ + kFixedRoundings) * kFp32Flush * raised;
  v_sum_limit_ = largest_finite(Dtype::fp32) / kLargestWeight / raised;
  if (rounds_after_descale(setting, setting.v, v_descale)) {
    floor_ += underflow_error(v_type, arithmetic) + subnormal_operand_error(v_type, arithmetic, kEpsilon);
    if (!setting.is_scaled && largest_finite(setting.v) * v_descale > largest_finite(v_type))
      v_sum_limit_ = largest_finite(v_type) / v_descale;
  }
  // Either a dequantised value or a weight times a scale could then overflow.
  if (setting.scaled_v.largest_value * raised > largest_finite(v_type) / 4) v_sum_limit_ = 0;
  if (arithmetic.steps.has(Step::narrow_partials)) {
    const Dtype dtype = partials_type(setting);
    // The visible keys may start in the middle of a partial result, which adds one more.
    const double partials = std::ceil((keys_ - 1) / std::max(arithmetic.keys_per_partial, 1)) + 1;
    relative += partials * roundoff(dtype, arithmetic);
    floor_ += partials * underflow_error(dtype, arithmetic) * std::exp(relative) * raised;
    v_sum_limit_ = std::min(v_sum_limit_, largest_finite(dtype) / std::exp(relative) / raised);
  }
  numerator_only_ = relative > 0 ? std::expm1(relative) : 0;
}

ATTNFUZZ_ANYWHERE void RowBound::add_sink(double weight, double sink) {
  if (sink != -kInfinity) add_weight(weight, max_ - sink, sink_error(sink));
}

ATTNFUZZ_ANYWHERE Element RowBound::lse(double value) const {
  if (!(sums_.gained < kLargestGain && sums_.kept > 0)) return {value, kInfinity, false};
  // Rescaling errors shift all weights. Half of that drift cancels in the output, but not in the log-sum-exp.
  const double drift = kRescaleDrift * keys_ * kEpsilon;
  const double bound = std::max(std::log1p(sums_.gained), -std::log(sums_.kept)) + drift;
  return {value, bound * lse_unit_, bound < std::numbers::ln2};
}

}  // namespace attnfuzz::oracle
