#include "oracle/row_bound.hpp"

#include <numbers>

#include "oracle/score_bound.hpp"

namespace attnfuzz::oracle {
namespace {

// Counts of fp32 roundings; docs/bound.md itemises each.
constexpr double kMaximumRoundings = 8;
constexpr double kGapRoundings = 16;
constexpr double kLogSumRoundings = 20;
constexpr double kFixedRoundings = 44;
constexpr double kSinkRoundings = 2;
constexpr double kRescaleDrift = 1.25;
constexpr double kTiledRoundingsPerKey = 1.5 + (1 + kRescaleDrift) / 4;
constexpr double kSerialRoundingsPerKey = 2 + kRescaleDrift;

/// fp64 makes no more roundings than the kernel is allowed, each 2^-29 as large, in the value and in the
/// bound.
constexpr double kOwnError = 1 + 0x1p-27;

}  // namespace

RowBound::RowBound(const Semantics& semantics, const RequestInputs& request, double slope,
                   const Softmax& softmax)
    : keys_(static_cast<double>(softmax.keys)),
      max_(softmax.max),
      log_sum_(softmax.log_sum),
      lse_unit_(semantics.conventions.lse_base == LseBase::two ? std::numbers::log2e : 1),
      out_roundoff_(unit_roundoff(semantics.out_dtype)),
      out_underflow_(underflow_error(semantics.out_dtype, semantics.arithmetic)),
      out_limit_(largest_finite(semantics.out_dtype)) {
  count_weight_errors(semantics, request, slope);
  count_numerator_errors(semantics, request);
}

void RowBound::count_weight_errors(const Semantics& semantics, const RequestInputs& request, double slope) {
  const Arithmetic& arithmetic = semantics.arithmetic;
  const double rounded = std::max({unit_roundoff(request.q.dtype), unit_roundoff(request.v.dtype),
                                   arithmetic.steps.has(Step::tf32) ? kTf32Cut : 0});
  const double sums =
      std::max(rounded + kTiledRoundingsPerKey * keys_ * kEpsilon, kSerialRoundingsPerKey * keys_ * kEpsilon);
  const double softmax = kMaximumRoundings * (std::abs(max_) + largest_bias(request, slope)) +
                         kLogSumRoundings * std::log(keys_ + 1) + kFixedRoundings;
  per_row_ = (sums + softmax * kEpsilon) * kOwnError;

  const double narrow = arithmetic.steps.has(Step::narrow_scores) ? unit_roundoff(request.q.dtype) : 0;
  per_gap_ = kGapRoundings * kEpsilon + narrow;
  per_sink_ = kSinkRoundings * kEpsilon + narrow;

  // A flushed rescaling factor takes weights with it that a lagging maximum had made larger.
  const bool fp16 = request.q.dtype == Dtype::fp16 || request.v.dtype == Dtype::fp16;
  weight_normal_ = fp16 ? smallest_normal(Dtype::fp16) : kLargestWeight * kFp32Flush;
  weight_underflow_ = fp16 ? underflow_error(Dtype::fp16, arithmetic) +
                                 (may_flush(Dtype::fp16, arithmetic) ? 0 : 32 * kEpsilon * weight_normal_)
                           : weight_normal_;
}

void RowBound::count_numerator_errors(const Semantics& semantics, const RequestInputs& request) {
  const Arithmetic& arithmetic = semantics.arithmetic;
  double relative = arithmetic.steps.has(Step::tf32) && request.v.dtype == Dtype::fp32 ? kTf32Cut : 0;
  floor_ = subnormal_operand_error(request.v.dtype, arithmetic) +
           (kSerialRoundingsPerKey * keys_ + kFixedRoundings) * kFp32Flush;
  v_sum_limit_ = largest_finite(Dtype::fp32) / kLargestWeight;
  if (arithmetic.steps.has(Step::narrow_partials)) {
    const Dtype dtype = semantics.out_dtype == Dtype::fp32 ? request.v.dtype : semantics.out_dtype;
    // The visible keys need not start where a partial does.
    const double partials = std::ceil((keys_ - 1) / std::max(arithmetic.keys_per_partial, 1)) + 1;
    relative += partials * unit_roundoff(dtype);
    floor_ += partials * underflow_error(dtype, arithmetic) * std::exp(relative);
    v_sum_limit_ = std::min(v_sum_limit_, largest_finite(dtype) / std::exp(relative));
  }
  numerator_only_ = relative > 0 ? std::expm1(relative) : 0;
}

void RowBound::add_sink(double weight, double sink) {
  if (sink != -kInfinity) add_weight(weight, max_ - sink, per_sink_ * std::abs(sink));
}

Element RowBound::lse(double value) const {
  if (!(gained_ < kLargestGain && kept_ > 0)) return {value, kInfinity, false};
  // The output sees only how far the rescalings move weights apart, which is half of how far they move them.
  const double drift = kRescaleDrift * keys_ * kEpsilon;
  const double bound = std::max(std::log1p(gained_), -std::log(kept_)) + drift;
  return {value, bound * lse_unit_, bound < std::numbers::ln2};
}

}  // namespace attnfuzz::oracle
