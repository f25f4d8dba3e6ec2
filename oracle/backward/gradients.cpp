// Turns the sums of each head into the bounds of stored gradients.
#include "oracle/backward/gradients.hpp"

#include <mutex>
#include <numbers>

#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/backward/head_runner.hpp"
#include "oracle/backward/stages.hpp"
#include "oracle/parallel.hpp"

namespace attnfuzz::oracle::backward {
namespace {

/// This bound is below the smallest step of every type, so only an exact zero passes.
constexpr double kOnlyZero = smallest_step(Dtype::fp32) / 2;
/// Covers the oracle's own rounding.
constexpr double kOwnError = 1 + 0x1p-20;

/// The last rounding of a gradient, to the type in which it is stored.
class Storing {
 public:
  Storing(Dtype dtype, const Arithmetic& arithmetic)
      : largest_(largest_finite(dtype)),
        roundoff_(roundoff(dtype, arithmetic)),
        underflow_(underflow_error(dtype, arithmetic)) {}

  /// The bound of a result that is off by at most `error` before this rounding.
  double bound(double value, double error) const {
    if (error == 0) return kOnlyZero;
    const double largest = std::abs(value) + error * kOwnError;
    if (!(largest <= largest_)) return kInfinity;
    return error * kOwnError + std::max(largest * roundoff_, underflow_);
  }

 private:
  double largest_;
  double roundoff_;
  double underflow_;
};

/// Finishes the bounds of one of dQ, dK and dV in one head.
class Finisher {
 public:
  /// The sum has `length` terms from `heads` query heads. `gain` is the scale that it includes, if any.
  Finisher(const Setting& setting, double length, int heads, double gain, bool has_subnormal_operands)
      : storing_(setting.out, setting.arithmetic) {
    const Arithmetic& arithmetic = setting.arithmetic;
    const double early = early_roundings(setting, length, heads);
    const double underflow = underflow_error(setting.out, arithmetic);
    const double subnormal = subnormal_operand_error(setting.q, arithmetic, kEpsilon);
    const bool is_prescaled =
        gain > 0 && (arithmetic.steps.has(Step::scaled_q) || arithmetic.steps.has(Step::narrow_scores));
    floor_ = (2 * length * kFp32Flush + early * heads * underflow) * std::max({1.0, gain, setting.cap});
    per_coefficient_ = (has_subnormal_operands ? subnormal : 0) +
                       (is_prescaled ? (underflow + subnormal) / std::min(gain, 1.0) : 0);
    // Each term's error is at least its magnitude times a rounding, so the error limits every partial sum.
    if (early > 0)
      limit_ = roundoff(setting.out, arithmetic) * largest_finite(setting.out) *
               (is_prescaled ? std::min(gain, 1.0) : 1);
  }

  /// `coefficients` bounds the sum of the magnitudes that multiply the operand's elements.
  double bound(double value, double error, double coefficients) const {
    if (!(error < limit_)) return kInfinity;
    return storing_.bound(value, error == 0 ? 0 : error + floor_ + coefficients * per_coefficient_);
  }

 private:
  Storing storing_;
  double floor_;
  double per_coefficient_;
  double limit_ = kInfinity;
};

/// Gathers the results of the heads.
class Collector {
 public:
  explicit Collector(const Problem& problem) : problem_(problem), heads_(problem.semantics.heads) {
    std::int64_t keys = 0;
    for (const RequestInputs& request : problem.requests) {
      rows_ += request.q_len;
      keys += request.kv_len;
    }
    shape(Output::out, rows_, heads_.q, heads_.v_size);
    shape(Output::lse, rows_, heads_.q, 1);
    shape(Output::dq, rows_, heads_.q, heads_.qk_size);
    shape(Output::dk, keys, heads_.kv, heads_.qk_size);
    shape(Output::dv, keys, heads_.kv, heads_.v_size);
    if (!problem.semantics.options.sinks.empty()) shape(Output::dsinks, 1, heads_.q, 1);
    if (!problem.dmask || problem.requests.empty()) return;
    const MaskSums& sums = *problem.dmask;
    const RequestInputs& first = problem.requests.front();
    const auto stored = [](bool is_summed, std::int64_t size) {
      return is_summed ? std::min<std::int64_t>(size, 1) : size;
    };
    mask_rows_ = stored(sums.rows, first.q_len);
    shape(Output::dmask, stored(sums.requests, std::ssize(problem.requests)) * mask_rows_,
          sums.heads ? 1 : heads_.q, stored(sums.keys, first.kv_len));
    const auto entries = static_cast<double>(all_[Output::dmask].values.size());
    mask_terms_ = static_cast<double>(rows_ * heads_.q * first.kv_len) / std::max(entries, 1.0);
  }

  void add(const Head& head, const HeadPlace& place) {
    const std::span results(head.results, head.rows);
    const std::span plans(head.plans, head.rows);
    const auto is_subnormal = [](const Magnitudes& vector) { return vector.subnormal > 0; };
    const double gain = std::abs(head.scale);
    const Finisher of_q(head.setting, static_cast<double>(head.keys), 1, gain,
                        std::ranges::any_of(std::span(head.k_magnitudes, head.keys), is_subnormal));
    double largest_k = 0;
    for (const Magnitudes& k : std::span(head.k_magnitudes, head.keys))
      largest_k = std::max<double>(largest_k, k.largest);
    const double scaled_k = largest_k * std::max(gain * std::numbers::log2e, 1.0);
    const double k_limit =
        head.setting.arithmetic.steps.has(Step::scaled_q) ? largest_finite(head.setting.k) : kInfinity;
    double dx = 0;
    double weights = 0;
    double largest_sums = 0;
    bool is_bounded = true;
    for (std::int64_t r = 0; r < head.rows; ++r) {
      const RowPlan& row = plans[r];
      RowResult& result = results[r];
      // A weight of zero does not hide an infinity, so even the keys that the row does not see must fit.
      result.is_bounded = result.is_bounded && std::isfinite(row.dlse) && scaled_k < k_limit &&
                          row.q.largest * row.q.nonzero * scaled_k < kLargestSum &&
                          row.dout_length * head.longest_v < largest_finite(head.setting.v) / 2;
      add_row(head, place, r, of_q);
      dx += result.largest_dx;
      weights += result.largest_weight;
      largest_sums += result.largest_reach * row.q.largest + result.largest_weight * row.dout.largest;
      is_bounded = is_bounded && result.is_bounded;
    }
    // A NaN in one row reaches every key of its tile, even the hidden ones.
    is_bounded = is_bounded && largest_sums < kLargestSum;
    const auto add_keys = [&](Output output, const MatrixPair& sums, const Finisher& finisher,
                              double coefficients) {
      Bounded& tensor = all_[output];
      for (std::int64_t j = 0; j < head.keys; ++j) {
        const Line line(sums, j);
        for (std::int64_t c = 0, n = tensor.index(place.first_key + j, place.kv_head, 0); c < tensor.columns;
             ++c, ++n) {
          tensor.values[n] = line.value(c);
          tensor.bounds[n] =
              is_bounded ? finisher.bound(line.value(c), line.size(c), coefficients) : kInfinity;
        }
      }
    };
    const auto rows = static_cast<double>(head.rows);
    add_keys(Output::dk, head.dk,
             {head.setting, rows, head.group, gain, std::ranges::any_of(plans, is_subnormal, &RowPlan::q)},
             dx);
    add_keys(Output::dv, head.dv,
             {head.setting, rows, head.group, 0, std::ranges::any_of(plans, is_subnormal, &RowPlan::dout)},
             weights);
  }

  Gradients finish() {
    const Arithmetic& arithmetic = problem_.semantics.arithmetic;
    const auto store = [&](Output output, Dtype dtype) {
      Bounded& tensor = all_[output];
      const Storing storing(dtype, arithmetic);
      for (std::size_t n = 0; n < tensor.values.size(); ++n)
        tensor.bounds[n] = storing.bound(tensor.values[n], tensor.bounds[n]);
    };
    store(Output::dsinks, Dtype::fp32);
    if (mask_terms_ > 0) store(Output::dmask, problem_.requests.front().bias.dtype);
    return std::move(all_);
  }

 private:
  void shape(Output output, std::int64_t tokens, int heads, std::int64_t columns) {
    const std::size_t count = tokens * heads * columns;
    all_[output] = {tokens, heads, columns, std::vector<double>(count),
                    std::vector<double>(output == Output::out || output == Output::lse ? 0 : count)};
  }

  /// Adds one of the `terms` terms of a sum in fp32.
  static void add_term(Bounded& sum, std::int64_t n, double value, double error, double growth) {
    sum.values[n] += value;
    sum.bounds[n] += error + growth * (std::abs(value) + error) + (error > 0 ? kFp32Flush : 0);
  }

  void add_row(const Head& head, const HeadPlace& place, std::int64_t r, const Finisher& finisher) {
    const Semantics& semantics = problem_.semantics;
    const RowResult& result = head.results[r];
    const std::int64_t row = r / head.group;
    const std::int64_t token = place.first_row + row;
    const int h = place.kv_head * head.group + static_cast<int>(r % head.group);
    std::copy_n(&Line(head.out, r).value(0), head.v_size,
                &all_[Output::out].values[all_[Output::out].index(token, h, 0)]);

    double lse = result.softmax.max + result.softmax.log_sum;
    if (!head.plans[r].keys.empty())
      lse += head.plans[r].slope * lse_slopes(semantics, problem_.requests[place.request], row);
    if (lse == -kInfinity && semantics.conventions.empty_lse == EmptyLse::plus_infinity) lse = kInfinity;
    all_[Output::lse].values[token * heads_.q + h] =
        semantics.conventions.lse_base == LseBase::two ? lse * std::numbers::log2e : lse;

    Bounded& dq = all_[Output::dq];
    const Line sums(head.dq, r);
    const double common = std::expm1(result.lse_error);
    for (std::int64_t c = 0, n = dq.index(token, h, 0); c < dq.columns; ++c, ++n) {
      const double value = dq.values[n] = sums.value(c);
      dq.bounds[n] = result.is_bounded
                         ? finisher.bound(value, sums.size(c) + common * std::abs(value), result.sum_of_dx)
                         : kInfinity;
    }
    const double unbounded = result.is_bounded ? 0 : kInfinity;
    if (!semantics.options.sinks.empty()) {
      const auto terms = static_cast<double>(rows_);
      add_term(all_[Output::dsinks], h, result.dsink, result.dsink_error + unbounded,
               summing_error(terms, terms));
    }
    if (mask_terms_ == 0) return;
    Bounded& dmask = all_[Output::dmask];
    const MaskSums& summed = *problem_.dmask;
    const std::int64_t start =
        dmask.index((summed.requests ? 0 : place.request * mask_rows_) + (summed.rows ? 0 : row),
                    summed.heads ? 0 : h, 0);
    // Each term may be stored in the mask's type before autograd adds them up.
    const Dtype dtype = problem_.requests.front().bias.dtype;
    const double growth =
        (1 + summing_error(mask_terms_, mask_terms_)) * (1 + roundoff(dtype, semantics.arithmetic)) - 1;
    const Line terms(head.dbias, r);
    for (std::int64_t j = 0; j < head.keys; ++j) {
      const double underflow = terms.size(j) > 0 ? underflow_error(dtype, semantics.arithmetic) : 0;
      add_term(dmask, start + (summed.keys ? 0 : j), terms.value(j), terms.size(j) + underflow + unbounded,
               growth);
    }
  }

  const Problem& problem_;
  const Heads& heads_;
  Gradients all_;
  std::int64_t rows_ = 0;
  std::int64_t mask_rows_ = 0;
  double mask_terms_ = 0;  ///< The number of scores that each entry of the mask is added to.
};

}  // namespace

Element Bounded::at(std::int64_t n) const {
  return {values[n], bounds[n], bounds[n] == kOnlyZero || bounds[n] < std::abs(values[n])};
}

Gradients gradients_of(const Problem& problem, const Method& method, bool may_use_gpu) {
  Collector collector(problem);
  std::vector<HeadPlace> places;
  for_each_head(problem, [&](const HeadPlace& place) { places.push_back(place); });
  // The GPU takes one head at a time.
  const int threads = may_use_gpu || method.precision == Precision::gpu ? 1 : method.threads;
  std::vector<HeadRunner> runners(threads, {problem, method.precision, may_use_gpu});
  std::mutex collecting;
  parallel_for(std::ssize(places), threads, [&](int worker, std::int64_t n) {
    const Head& head = runners[worker].run(places[n]);
    const std::scoped_lock lock(collecting);
    collector.add(head, places[n]);
  });
  Gradients gradients = collector.finish();
  if (method.precision == Precision::exact) make_exact(problem, gradients, kExactBudget);
  return gradients;
}

}  // namespace attnfuzz::oracle::backward
