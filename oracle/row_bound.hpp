// From the errors of a row's scores to the bounds of its output and log-sum-exp: "Weights" and the sections
// after it in docs/bound.md.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "oracle/answer.hpp"
#include "oracle/inputs.hpp"
#include "oracle/rounding.hpp"

namespace attnfuzz::oracle {

/// A weight below e to this power is zero to any kernel, and too small for any V to bring back into range.
inline constexpr double kNegligibleLogWeight = -400;

/// A row's exact softmax, the sink included.
struct Softmax {
  std::int64_t keys = 0;  ///< From the first visible one to the last.
  double max = 0;
  double log_sum = 0;  ///< The log-sum-exp less `max`.
};

/// Give it every visible key and the sink, then ask for the elements.
class RowBound {
 public:
  RowBound(const Semantics& semantics, const RequestInputs& request, double slope, const Softmax& softmax);

  /// Takes a key whose score lies `gap` below the maximum. Returns how far its weight can be off in the
  /// numerator.
  double add_key(double weight, double gap, double score_error, const Magnitudes& v) {
    v_sum_ += v.largest;
    return in_numerator(weight, add_weight(weight, gap, score_error));
  }

  /// The same for a run of keys, without branches: scores become `weights`, and their errors what add_key
  /// returns. It does nothing, and says so, unless each error is small and none is negative.
  static constexpr int kRun = 64;
  bool add_ordinary_run(const double* __restrict weights, double* __restrict scores,
                        double* __restrict errors, const Magnitudes* v) {
    const RowBound row = *this;
    std::int64_t unusual = 0;
    for (int n = 0; n < kRun; ++n) {
      const double d = row.log_error(row.max_ - scores[n], errors[n]);
      unusual += (errors[n] < 0 ? 1 : 0) + (d < kSmallError ? 0 : 1);
    }
    if (unusual > 0) return false;
    std::array<std::array<double, kRun>, 3> terms;
    for (int n = 0; n < kRun; ++n) {
      const double gap = row.max_ - scores[n];
      const double d = row.log_error(gap, errors[n]);
      const Drift drift = row.small_drift(weights[n], d);
      const bool negligible = d - gap - row.log_sum_ < kNegligibleLogWeight;
      terms[0][n] = negligible ? 0 : drift.gained;
      terms[1][n] = negligible ? 0 : drift.kept;
      terms[2][n] = v[n].largest;
      scores[n] = weights[n];
      errors[n] = row.in_numerator(weights[n], terms[0][n]);
    }
    for (auto& sums : terms) {
#pragma GCC unroll 6
      for (int half = kRun / 2; half > 0; half /= 2) {
        for (int n = 0; n < half; ++n) sums[n] += sums[n + half];
      }
    }
    gained_ += terms[0][0];
    kept_ += terms[1][0];
    v_sum_ += terms[2][0];
    return true;
  }

  void add_sink(double weight, double sink);

  /// `spread` is the sum over the keys of what add_key returned times |v| in this column.
  Element output(double value, double spread) const {
    if (!bounded()) return {value, kInfinity, false};
    if (spread == 0) return {value, kOnlyZero, true};
    const double unrounded = (spread + std::abs(value) * gained_ + floor_ * (1 + gained_)) / kept_;
    const double largest = std::abs(value) + unrounded;
    if (!(largest <= out_limit_)) return {value, kInfinity, false};
    const double bound = unrounded + std::max(largest * out_roundoff_, out_underflow_);
    return {value, bound, bound < std::abs(value)};
  }

  /// `value` is in the subject's conventions already.
  Element lse(double value) const;

 private:
  /// A bound that admits no number of any output type but zero.
  static constexpr double kOnlyZero = smallest_step(Dtype::fp32) / 2;
  /// Weights that can grow by more, on top of a lagging maximum, overflow fp16.
  static constexpr double kLargestGain = 0x1p7;
  static constexpr double kSmallError = 0x1p-4;

  bool bounded() const { return gained_ < kLargestGain && kept_ > 0 && v_sum_ <= v_sum_limit_; }

  /// How far a weight can be off, and the least that it can be.
  struct Drift {
    double gained = 0;
    double kept = 0;
  };

  double log_error(double gap, double score_error) const { return score_error + gap * per_gap_ + per_row_; }

  Drift with_underflow(double weight, double gain, double least) const {
    const double most_lost = std::min(weight + gain, weight_underflow_);
    const double lost = least < weight_normal_ ? most_lost : 0;
    return {gain + lost, std::max(least - lost, 0.0)};
  }

  /// Above e^d - 1 and below e^-d for d under kSmallError.
  Drift small_drift(double weight, double d) const {
    return with_underflow(weight, weight * d * (1 + d * (0.5 + 0.2 * d)), weight * (1 - d));
  }

  double in_numerator(double weight, double error) const {
    const double whole = error + (weight + error) * numerator_only_;
    return error == 0 ? 0 : whole;
  }

  double add_weight(double weight, double gap, double score_error) {
    const double d = log_error(gap, score_error);
    const double log_most = d - gap - log_sum_;
    if (log_most < kNegligibleLogWeight) return 0;
    const Drift drift = d < kSmallError
                            ? small_drift(weight, d)
                            : with_underflow(weight, std::exp(log_most) - weight, weight * std::exp(-d));
    gained_ += drift.gained;
    kept_ += drift.kept;
    return drift.gained;
  }

  void count_weight_errors(const Semantics& semantics, const RequestInputs& request, double slope);
  void count_numerator_errors(const Semantics& semantics, const RequestInputs& request);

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

  double gained_ = 0;  ///< The most that the denominator, exactly 1, can be off.
  double kept_ = 0;    ///< The least that it can be.
  double v_sum_ = 0;
};

}  // namespace attnfuzz::oracle
