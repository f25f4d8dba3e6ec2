// The rows on which readings are tried first, and on which their numbers are fitted.
#pragma once

#include "oracle/causes/witness.hpp"

namespace attnfuzz::oracle {

class Panel {
 public:
  /// Mostly wrong rows, from all scenes.
  explicit Panel(std::span<const Scene> scenes);

  /// Takes in a row that refuted `reading`. False if the panel is full.
  bool add(const Scene& scene, const RowId& id, const Reading& reading);

  bool fits(const Reading& reading);
  /// The logarithm of how far the reading is from what the kernel gave.
  double loss(const Reading& reading);

  /// Sets one number to its best, other than one that changes nothing.
  void fit(Reading& reading, std::size_t which);

  /// Sets a factor from 1/16 to 16 on a fine grid, since peaked rows leave several dips close together.
  void fit_finely(Reading& reading, std::size_t which);

  /// Sets a window and a right edge at once, roughly: bands of several widths slide over the keys.
  void fit_band(Reading& pair);

  /// How far one number can go up or down from one that fits. Infinite if as far as it matters.
  double furthest(Reading reading, std::size_t which, int direction);

  std::int64_t rows() const { return std::ssize(witnesses_); }

  /// What one loss() costs.
  std::int64_t keys() const;

 private:
  std::vector<double> rising_values(const Reading& reading, std::size_t which) const;
  /// Places the best of `values`, of equals the smallest, and gives its loss.
  double sweep(Reading& reading, const Witness::Placing& place, std::span<const double> values);
  void search(Reading& reading, std::size_t which);
  void search_from(Reading& reading, std::size_t which, std::span<const double> grid, double step);
  void fit_offset(Reading& reading, std::size_t which);
  /// No edge or position that moves further changes more.
  double reach() const;

  std::vector<Witness> witnesses_;
};

}  // namespace attnfuzz::oracle
