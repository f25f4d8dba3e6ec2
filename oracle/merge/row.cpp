#include "oracle/merge/row.hpp"

#include <numbers>

#include "oracle/rounding.hpp"

namespace attnfuzz::oracle {
namespace {

constexpr Element kUnbounded{.bound = kInfinity, .judged = false};

/// If a weight's logarithm can be off by more than this, a correct kernel could overflow.
constexpr double kWildestWeight = 64;

double natural_unit(LseBase base) { return base == LseBase::two ? std::numbers::ln2 : 1; }

/// `magnitudes` is |a| + |b| over the parts that are not empty. `weight_error` bounds each weight's error.
Element merged_element(double value, double magnitudes, double weight_error, Dtype dtype) {
  if (magnitudes == 0) return {};
  const double before_rounding = weight_error * magnitudes + 8 * (1 + weight_error) * kFp32Flush;
  const double largest = std::abs(value) + before_rounding;
  if (!(2 * (1 + weight_error) * magnitudes <= largest_finite(Dtype::fp32)) ||
      largest > largest_finite(dtype))
    return kUnbounded;
  const double bound = before_rounding + std::max(unit_roundoff(dtype) * largest, underflow_error(dtype, {}));
  return {value, bound, bound < std::abs(value)};
}

}  // namespace

PartRow read_row(const Attended& from, std::int64_t token, int head, int size) {
  PartRow row{from.lse.data != nullptr ? from.lse.at(token, head, 0) : 0, std::vector<double>(size)};
  for (int c = 0; c < size; ++c) row.values[c] = from.out.at(token, head, c);
  return row;
}

PartRow merge_in_fp64(const PartRow& a, const PartRow& b, LseBase base) {
  if (a.is_empty()) return b;
  if (b.is_empty()) return a;
  const PartRow& higher = a.lse >= b.lse ? a : b;
  const PartRow& lower = a.lse >= b.lse ? b : a;
  const double ratio = std::exp((lower.lse - higher.lse) * natural_unit(base));
  PartRow row{higher.lse + std::log1p(ratio) / natural_unit(base), higher.values};
  for (std::size_t c = 0; c < row.values.size(); ++c)
    row.values[c] = (row.values[c] + ratio * lower.values[c]) / (1 + ratio);
  return row;
}

OwnedAnswer merge_answer(const PartRow& a, const PartRow& b, const Conventions& conventions, Dtype out_dtype,
                         Precision precision) {
  const std::size_t size = a.values.size();
  if (a.is_empty() && b.is_empty()) {
    return {std::vector<Element>(size),
            {conventions.empty_lse == EmptyLse::plus_infinity ? kInfinity : -kInfinity}};
  }
  const double unit = natural_unit(conventions.lse_base);
  const double top = unit * std::abs(a.is_empty() ? b.lse : b.is_empty() ? a.lse : std::max(a.lse, b.lse));
  const double gap = a.is_empty() || b.is_empty() ? 0 : unit * std::abs(a.lse - b.lse);
  const double log_weight_error = kEpsilon * (9 * top + 36);
  OwnedAnswer answer{std::vector<Element>(size, kUnbounded), kUnbounded};
  if (std::isnan(a.lse) || std::isnan(b.lse) || log_weight_error > kWildestWeight) return answer;

  const PartRow row = precision == Precision::exact ? merge_exactly(a, b, conventions.lse_base)
                                                    : merge_in_fp64(a, b, conventions.lse_base);
  const double weight_error = std::expm1(log_weight_error);
  for (std::size_t c = 0; c < size; ++c) {
    const double magnitudes =
        (a.is_empty() ? 0 : std::abs(a.values[c])) + (b.is_empty() ? 0 : std::abs(b.values[c]));
    answer.out[c] = merged_element(row.values[c], magnitudes, weight_error, out_dtype);
  }
  const double lse_error = kEpsilon * (7 * top + 12 * gap + 18);
  // With a larger gap, converting the lower log-sum-exp to another base can overflow, so there is no bound.
  if (gap < 0x1p126) answer.lse = {row.lse, lse_error / unit, lse_error < std::numbers::ln2};
  return answer;
}

}  // namespace attnfuzz::oracle
