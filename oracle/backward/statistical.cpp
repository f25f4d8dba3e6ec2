// The statistical test of long sums. See "Long sums" in docs/internals/backward-bound.md.
#include "oracle/backward/bound.hpp"
#include "oracle/backward/head_runner.hpp"
#include "oracle/backward/judge.hpp"

namespace attnfuzz::oracle::backward {
namespace {

/// In a shorter sum, the worst case is hardly wider than this test's limit.
constexpr std::int64_t kLongSum = 256;
/// A correct row exceeds its limit with a probability of about e to the minus this power.
constexpr double kTail = 40;

/// The typical size of the elements of an operand, whose rows are padded with zeros.
struct OperandSize {
  OperandSize(const float* elements, std::int64_t rows, std::int64_t stride, std::int64_t columns) {
    double squares = 0;
    double magnitudes = 0;
    for (const double element : std::span(elements, rows * stride)) {
      squares += element * element;
      magnitudes += std::abs(element);
    }
    square_per_magnitude = magnitudes > 0 ? squares / magnitudes : 0;
    root_mean_square = std::sqrt(squares / static_cast<double>(std::max<std::int64_t>(rows * columns, 1)));
  }

  double square_per_magnitude;  ///< It turns a sum of e²·|y| into one of e²·y².
  double root_mean_square;      ///< It is at least the mean magnitude.
};

/// One row of a gradient, and what the stages found for it.
struct SummedRow {
  Output output;
  std::int64_t first_token;  ///< That of its request.
  std::int64_t index;
  int head;
  const MatrixPair& sums;
  std::int64_t line;
  double square_per_magnitude;
  double relative;         ///< The errors that are proportional to the result.
  double underflow;        ///< The absolute error of each element.
  double delta_error = 0;  ///< For dQ. It multiplies the values of `sums`.
};

class LongSums {
 public:
  LongSums(const Gradients& gradients, const Results& results) : gradients_(gradients), results_(results) {}

  void test(const Head& head, const HeadPlace& place) {
    const Setting& setting = head.setting;
    const double underflow = (head.group + 1) * underflow_error(setting.out, setting.arithmetic) *
                             std::max({1.0, std::abs(head.scale), setting.cap});
    const auto relative = [&](std::int64_t length, int heads) {
      const auto terms = static_cast<double>(length);
      return growth_in_sum(setting, terms, terms, heads) * (1 + operands_error(setting)) - 1 +
             roundoff(setting.out, setting.arithmetic);
    };
    // A dS that underflows is lost in proportion to its weight, which depends on the operand. These errors
    // need not cancel, so they count in full.
    double gain = std::max({1.0, std::abs(head.scale), setting.cap});
    for (std::int64_t r = 0; r < head.rows; ++r)
      gain = std::max(gain, std::abs(head.scale * head.plans[r].temperature));
    const auto lost_in_sum = [&](const OperandSize& operand, std::int64_t terms) {
      return underflow_error(setting.q, setting.arithmetic) * gain * static_cast<double>(terms) *
             operand.root_mean_square;
    };
    const OperandSize k(head.k, head.keys, head.dk.stride, setting.qk_size);
    const double lost_in_dq = lost_in_sum(k, head.keys);
    request_ = place.request;
    for (std::int64_t r = 0; r < head.rows; ++r) {
      const std::int64_t keys = head.plans[r].keys.size();
      const RowResult& row = head.results[r];
      if (keys < kLongSum) continue;
      test({Output::dq, place.first_row, r / head.group,
            place.kv_head * head.group + static_cast<int>(r % head.group), head.dq, r, k.square_per_magnitude,
            relative(keys, 1) + std::expm1(row.lse_error), underflow + lost_in_dq, row.delta_error});
    }
    if (head.summed_rows < kLongSum) return;
    const OperandSize q(head.q, head.rows, head.dq.stride, setting.qk_size);
    const OperandSize dout(head.dout, head.rows, head.out.stride, head.v_size);
    const double lost_in_dk = lost_in_sum(q, head.rows);
    const double of_keys = relative(head.rows, head.group);
    for (std::int64_t j = 0; j < head.keys; ++j) {
      test({Output::dk, place.first_key, j, place.kv_head, head.dk, j, q.square_per_magnitude, of_keys,
            underflow + lost_in_dk});
      test({Output::dv, place.first_key, j, place.kv_head, head.dv, j, dout.square_per_magnitude, of_keys,
            underflow});
    }
  }

  const std::optional<Mismatch>& worst() const { return worst_; }

 private:
  void test(const SummedRow& row) {
    const auto got = results_.find(row.output);
    if (got == results_.end()) return;
    const Bounded& exact = gradients_[row.output];
    const std::int64_t token = row.first_token + row.index;
    // These are sums of squares over the row's columns.
    double errors = 0;
    double values = 0;
    double mean_key = 0;
    double variance = 0;
    Mismatch largest{row.output, request_, row.index, row.head};
    for (int c = 0; c < exact.columns; ++c) {
      const Element element = exact.at(exact.index(token, row.head, c));
      if (element.bound == kInfinity) return;
      const double value = got->second.at(token, row.head, c);
      errors += element.error(value) * element.error(value);
      values += element.value * element.value;
      const std::int64_t n = row.line * row.sums.stride + c;
      mean_key += row.sums.values[n] * row.sums.values[n];
      variance += row.sums.sizes[n] * row.square_per_magnitude;
      if (element.error(value) >= std::abs(largest.got - largest.exact))
        largest = {row.output, request_, row.index, row.head, c, value, element.value, element.bound};
    }
    const auto columns = static_cast<double>(exact.columns);
    const double tail = 1 + 2 * std::sqrt(kTail / columns) + 2 * kTail / columns;
    const double limit = std::sqrt(variance * tail) + row.relative * std::sqrt(values) +
                         row.delta_error * std::sqrt(mean_key) + row.underflow * std::sqrt(columns);
    if (!(std::sqrt(errors) > worst_ratio_ * limit)) return;
    worst_ratio_ = std::sqrt(errors) / limit;
    // A rounding error is spread evenly up to its worst case, and a term's worst case adds at least two.
    largest.excess = {std::sqrt(errors / columns), std::sqrt(variance / columns / 6),
                      limit / std::sqrt(columns)};
    worst_ = largest;
  }

  const Gradients& gradients_;
  const Results& results_;
  std::int64_t request_ = 0;
  double worst_ratio_ = 1;
  std::optional<Mismatch> worst_;
};

}  // namespace

std::optional<Mismatch> test_long_sums(const Problem& problem, const Gradients& gradients,
                                       const Results& results, const Method& method, bool may_use_gpu) {
  // Each of the other steps has errors that all terms of a sum share.
  if (!EnumSet{Step::approx_tanh, Step::tf32}.has_all(problem.semantics.arithmetic.steps - kFp8Steps))
    return std::nullopt;
  LongSums sums(gradients, results);
  HeadRunner runner(problem, method.precision, may_use_gpu);
  for_each_head(problem, [&](const HeadPlace& place) {
    const RequestInputs& request = problem.requests[place.request];
    const std::int64_t rows = request.q_len * problem.semantics.heads.group();
    if (std::max(rows, request.kv_len) >= kLongSum && rows > 0)
      sums.test(runner.run(place, Sums::statistical), place);
  });
  return sums.worst();
}

}  // namespace attnfuzz::oracle::backward
