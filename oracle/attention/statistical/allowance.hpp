// The limit on the error that correct rounding can plausibly give one row. See
// docs/internals/statistical-test.md.
#pragma once

#include <span>
#include <vector>

#include "oracle/attention/setting.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz::oracle {

/// A sum of independent roundings exceeds this many standard deviations with a probability below 10^-17.
inline constexpr double kDeviations = 9;

/// Measuring how the errors of a row's columns correlate costs about a hundred times more than the rest of
/// the test. Ignoring it gives a narrower limit, so it is measured only for a row that fails without it.
enum class Correlation { ignored, measured };

/// A row's error is the sum of three parts: a factor common to all columns, an error in each column that has
/// a fixed limit, and a sum of independent random errors.
class Allowance {
 public:
  Allowance(const Setting& setting, std::vector<double> exact, Correlation correlation);

  const std::vector<double>& exact() const { return exact_; }

  /// Lets the common factor fall below 1 by a further `below`, or exceed it by a further `above`.
  void add_common(double below, double above) { common_.widen(below, above); }
  void add_fixed(std::size_t column, double below, double above) { fixed_[column].widen(below, above); }
  void add_fixed(std::size_t column, double error) { add_fixed(column, error, error); }
  /// Adds an independent rounding that moves the row by `direction` times a uniform number from -1 to 1.
  void add_random(std::span<const double> direction);
  /// Adds one that moves only a single column.
  void add_random(std::size_t column, double half_width);
  /// Call this after adding all errors. It multiplies them by `gain`, to allow for too small a denominator.
  void finish(double gain);

  bool admits(std::span<const double> got) const;
  /// Measures by how much an output that is not admitted exceeds the limit.
  Excess excess(std::span<const double> got) const;
  /// How far one element can be from its exact value, on the side where `got` lies.
  double element_limit(std::size_t column, double got) const;

 private:
  /// Limits on the size of a negative error and of a positive one.
  struct Limits {
    double below = 0;
    double above = 0;

    void widen(double more_below, double more_above) { *this = {below + more_below, above + more_above}; }
    void scale(double gain) { *this = {below * gain, above * gain}; }
    double on_side_of(double error) const { return error < 0 ? below : above; }
  };

  double fixed_limit(std::size_t column, double got, double error) const;
  /// The column's weight in the least-squares estimate of a factor on the whole row.
  double share_of_factor(std::size_t column) const;
  /// Tests the part of the error that is parallel to the exact row, in which the columns' noise averages out.
  bool admits_factor(std::span<const double> got) const;
  /// The squared length, in standard deviations, of the error that is left for the random part to explain.
  double residual(std::span<const double> got, double common) const;

  std::vector<double> exact_;
  double out_roundoff_;
  Limits common_;
  std::vector<Limits> fixed_;
  std::vector<double> variance_;
  std::vector<double> covariance_;  ///< [column, column], or empty if correlation is ignored.
  double residual_limit_ = 0;
  double factor_limit_ = 0;
};

}  // namespace attnfuzz::oracle
