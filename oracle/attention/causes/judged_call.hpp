// One call's outputs, held against the call as it was meant and against other readings of it.
#pragma once

#include <optional>
#include <vector>

#include "oracle/attention/causes/hypothesis.hpp"
#include "oracle/attention/row_index.hpp"

namespace attnfuzz::oracle {

/// Infinite for NaN and where the bound is zero; ErrorMap::kNotJudged for an infinite bound.
double error_over_bound(const Element& element, double got);

/// As a float that is above 1 exactly if the element is wrong.
float narrowed_ratio(double ratio, bool wrong);

/// Sums over elements.
struct Residual {
  std::int64_t elements = 0;
  std::int64_t judged = 0;
  std::int64_t wrong = 0;
  std::int64_t telling = 0;  ///< Judged elements that are neither zero nor infinite.
  /// Of errors over bounds, each cut at 100. In units of 2^-12, so that the order of adding does not matter.
  std::int64_t squares = 0;
  std::int64_t wrong_squares = 0;

  /// Of the finite errors themselves, and of what the kernel gave: in the output, and in the log-sum-exp.
  std::array<double, 2> errors{};
  std::array<double, 2> sizes{};

  std::optional<RowId> first_wrong;

  Residual& operator+=(const Residual& other);
};

struct OwnedAnswer {
  std::vector<Element> out;
  Element lse;
};

class JudgedCall {
 public:
  /// Judges every wanted row.
  JudgedCall(const Evidence& evidence, int threads);

  const Evidence& evidence() const { return evidence_; }
  const Heads& heads() const { return evidence_.problem.semantics.heads; }
  /// The result refers to `reading`.
  CallUnderHypothesis under(const Hypothesis& reading) const { return {evidence_, first_rows_, reading}; }

  // As the call was meant.
  const Residual& residual() const { return residual_; }
  /// The largest error over bound of each wanted row in each head, in order.
  std::span<const float> ratios() const { return ratios_; }
  RowId id_at(std::int64_t index) const { return index_.at(index); }
  /// For a row whose error is `ratio` times the statistical test's limit: counts it as wrong, with every row
  /// whose error would pass the same limit relative to its own size.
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
  Residual recheck(const Hypothesis& reading, std::span<const RowRange> rows, Stop stop) const;
  OwnedAnswer answer(const Hypothesis& reading, const RowId& id) const;

  /// A reading that leaves a row without any bound says nothing of it, unless the row is not finite either.
  bool may_be_unbounded(const RowId& id) const;

  /// Whether so many weights can be told from the judged rows' outputs, and do not follow from the others.
  bool has_free_weights(const Hypothesis& reading, std::int64_t count) const;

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
