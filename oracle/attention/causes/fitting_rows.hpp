// A few cached rows on which each hypothesis is tried first, and on which its parameters are fitted.
#pragma once

#include "oracle/attention/causes/cached_row.hpp"

namespace attnfuzz::oracle {

class FittingRows {
 public:
  /// Chooses mostly wrong rows, from all the calls.
  explicit FittingRows(std::span<const JudgedCall> calls);

  /// Adds a row that refuted `hypothesis`. Returns false if there is no room for another row.
  bool add(const JudgedCall& call, const RowId& id, const Hypothesis& hypothesis);

  bool fits(const Hypothesis& hypothesis);
  /// The logarithm of the distance between the kernel's output and the output under `hypothesis`.
  double loss(const Hypothesis& hypothesis);

  /// Sets the parameter of change `which` to its best value, excluding the value that would change nothing.
  void fit(Hypothesis& hypothesis, std::size_t which);

  /// Fits a factor from 1/16 to 16 on a fine grid, since peaked rows give the loss several close minima.
  void fit_finely(Hypothesis& hypothesis, std::size_t which);

  /// Roughly fits a left window and a right edge together, by sliding bands of several widths over the keys.
  void fit_band(Hypothesis& pair);

  /// The furthest value in `direction` at which a parameter still fits, or an infinity if there is no limit.
  double furthest(Hypothesis hypothesis, std::size_t which, int direction);

  std::int64_t rows() const { return std::ssize(rows_); }

  /// The total number of keys in the rows, which is the cost of one call of loss().
  std::int64_t keys() const;

 private:
  std::vector<double> rising_values(const Hypothesis& hypothesis, std::size_t which) const;
  /// Sets the parameter to the best of `values`, preferring small magnitudes in a tie, and returns its loss.
  double sweep(Hypothesis& hypothesis, const CachedRow::Placing& place, std::span<const double> values);
  void search(Hypothesis& hypothesis, std::size_t which);
  void search_from(Hypothesis& hypothesis, std::size_t which, std::span<const double> grid, double step);
  void fit_offset(Hypothesis& hypothesis, std::size_t which);
  /// The largest shift of an edge or a position that is worth trying. A larger one changes nothing more.
  double reach() const;

  std::vector<CachedRow> rows_;
};

}  // namespace attnfuzz::oracle
