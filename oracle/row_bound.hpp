// From the errors of a row's scores to the bounds of its output and log-sum-exp: "Weights" and the sections
// after it in docs/bound.md.
#pragma once

#include <algorithm>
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
    const double error = add_weight(weight, gap, score_error);
    return error == 0 ? 0 : error + (weight + error) * numerator_only_;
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

  bool bounded() const { return gained_ < kLargestGain && kept_ > 0 && v_sum_ <= v_sum_limit_; }

  double add_weight(double weight, double gap, double score_error) {
    const double d = score_error + gap * per_gap_ + per_row_;
    const double log_most = d - gap - log_sum_;
    if (log_most < kNegligibleLogWeight) return 0;
    double gain = 0;
    double least = 0;
    if (d < 0x1p-4) {
      // Above e^d - 1 and below e^-d in this range.
      gain = weight * d * (1 + d * (0.5 + 0.2 * d));
      least = weight * (1 - d);
    } else {
      gain = std::exp(log_most) - weight;
      least = weight * std::exp(-d);
    }
    const double lost = least < weight_normal_ ? std::min(weight + gain, weight_underflow_) : 0;
    gained_ += gain + lost;
    kept_ += std::max(least - lost, 0.0);
    return gain + lost;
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
