// Compares one call's outputs with the correct answer, and with the answer under any hypothesis.
#pragma once

#include <optional>
#include <vector>

#include "oracle/attention/causes/hypothesis.hpp"
#include "oracle/attention/row_index.hpp"

namespace attnfuzz::oracle {

/// Returns infinity for NaN or for any error against a zero bound, and kNotJudged for an infinite bound.
double error_over_bound(const Element& element, double got);

/// Converts a ratio of error to bound to a float that is above 1 if and only if `wrong` is set.
float narrowed_ratio(double ratio, bool wrong);

/// Totals from comparing elements with their answers.
struct Residual {
  std::int64_t elements = 0;
  std::int64_t judged = 0;
  std::int64_t wrong = 0;
  std::int64_t telling = 0;  ///< Judged elements that are neither zero nor infinite.
  /// Sums of (error / bound)^2, each ratio capped at 100. They count 2^-12s, so any order of adding agrees.
  std::int64_t squares = 0;
  std::int64_t wrong_squares = 0;

  /// Sums of squares of the finite errors and of the kernel's values, for [output, log-sum-exp].
  std::array<double, 2> errors{};
  std::array<double, 2> sizes{};

  std::optional<RowId> first_wrong;

  Residual& operator+=(const Residual& other);
};

class JudgedCall {
 public:
  /// Judges every wanted row.
  JudgedCall(const Evidence& evidence, int threads);

  const Evidence& evidence() const { return evidence_; }
  const Heads& heads() const { return evidence_.problem.semantics.heads; }
  /// The result holds a reference to `hypothesis`.
  CallUnderHypothesis under(const Hypothesis& hypothesis) const {
    return {evidence_, first_rows_, hypothesis};
  }

  // These describe the comparison with the correct answer, under no hypothesis.
  const Residual& residual() const { return residual_; }
  /// The largest ratio of error to bound in each wanted row and head, in the order of RowIndex.
  std::span<const float> ratios() const { return ratios_; }
  RowId id_at(std::int64_t index) const { return index_.at(index); }
  /// Marks row `id` as wrong, where its error is `ratio` times the statistical test's limit. It also marks
  /// every row whose error, relative to its own size, exceeds the same limit.
  void blame_rows_like(const RowId& id, double ratio);
  const std::vector<bool>& wrong_columns() const { return wrong_columns_; }
  struct Symptoms {
    std::int64_t lse = 0;  ///< Wrong log-sum-exps. The others count wrong elements of the output.
    std::int64_t not_finite = 0;
    std::int64_t zero = 0;
    std::int64_t too_small = 0;  ///< In magnitude.
  };
  const Symptoms& symptoms() const { return symptoms_; }

  /// A few dozen rows spread over the wanted ones, with some wrong ones among them.
  std::span<const RowRange> sample() const { return sample_; }

  enum class Stop { at_first_wrong, never };
  Residual recheck(const Hypothesis& hypothesis, std::span<const RowRange> rows, Stop stop) const;
  OwnedAnswer answer(const Hypothesis& hypothesis, const RowId& id) const;

  /// A hypothesis may leave a row without a bound only if it had none, or if its output is not finite.
  bool may_be_unbounded(const RowId& id) const;

  /// Whether the outputs of the judged rows determine at least `count` independent softmax weights.
  bool has_free_weights(const Hypothesis& hypothesis, std::int64_t count) const;

  bool has_same_effect(const Hypothesis& a, const Hypothesis& b) const;

 private:
  Residual compare(const RowAnswer& answer) const;
  void survey(const RowAnswer& answer);
  void choose_sample();

  Evidence evidence_;
  int threads_;
  std::vector<std::int64_t> first_rows_;
  RowIndex index_;
  std::vector<float> ratios_;
  std::vector<float> suspicions_;  ///< As in RowNote.
  std::vector<bool> wrong_columns_;
  Symptoms symptoms_;
  Residual residual_;
  std::vector<RowRange> sample_;
};

}  // namespace attnfuzz::oracle
