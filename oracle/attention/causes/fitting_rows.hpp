// The rows on which readings are tried first, and on which their numbers are fitted.
#pragma once

#include "oracle/attention/causes/cached_row.hpp"

namespace attnfuzz::oracle {

class FittingRows {
 public:
  /// Mostly wrong rows, from all scenes.
  explicit FittingRows(std::span<const JudgedCall> scenes);

  /// Takes in a row that refuted `reading`. False if the panel is full.
  bool add(const JudgedCall& scene, const RowId& id, const Hypothesis& reading);

  bool fits(const Hypothesis& reading);
  /// The logarithm of how far the reading is from what the kernel gave.
  double loss(const Hypothesis& reading);

  /// Sets one number to its best, other than one that changes nothing.
  void fit(Hypothesis& reading, std::size_t which);

  /// Sets a factor from 1/16 to 16 on a fine grid, since peaked rows leave several dips close together.
  void fit_finely(Hypothesis& reading, std::size_t which);

  /// Sets a window and a right edge at once, roughly: bands of several widths slide over the keys.
  void fit_band(Hypothesis& pair);

  /// How far one number can go up or down from one that fits. Infinite if as far as it matters.
  double furthest(Hypothesis reading, std::size_t which, int direction);

  std::int64_t rows() const { return std::ssize(witnesses_); }

  /// What one loss() costs.
  std::int64_t keys() const;

 private:
  std::vector<double> rising_values(const Hypothesis& reading, std::size_t which) const;
  /// Places the best of `values`, of equals the smallest, and gives its loss.
  double sweep(Hypothesis& reading, const CachedRow::Placing& place, std::span<const double> values);
  void search(Hypothesis& reading, std::size_t which);
  void search_from(Hypothesis& reading, std::size_t which, std::span<const double> grid, double step);
  void fit_offset(Hypothesis& reading, std::size_t which);
  /// No edge or position that moves further changes more.
  double reach() const;

  std::vector<CachedRow> witnesses_;
};

}  // namespace attnfuzz::oracle
