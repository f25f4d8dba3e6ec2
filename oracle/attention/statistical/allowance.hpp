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

  void add_common(double share) { common_ += share; }
  void add_fixed(std::size_t column, double error) { fixed_[column] += error; }
  /// Adds an independent rounding that moves the row by `direction` times a uniform number from -1 to 1.
  void add_random(std::span<const double> direction);
  /// Adds one that moves only a single column.
  void add_random(std::size_t column, double half_width);
  /// Call this after adding all errors. It multiplies them by `gain`, to allow for too small a denominator.
  void finish(double gain);

  bool admits(std::span<const double> got) const;
  /// Measures by how much an output that is not admitted exceeds the limit.
  Excess excess(std::span<const double> got) const;
  /// How far one element can be from its exact value.
  double element_limit(std::size_t column, double got) const;

 private:
  double fixed_limit(std::size_t column, double got) const;
  /// The squared length, in standard deviations, of the error that is left for the random part to explain.
  double residual(std::span<const double> got, double common) const;

  std::vector<double> exact_;
  double out_roundoff_;
  double common_ = 0;
  std::vector<double> fixed_;
  std::vector<double> variance_;
  std::vector<double> covariance_;  ///< [column, column], or empty if correlation is ignored.
  double residual_limit_ = 0;
};

}  // namespace attnfuzz::oracle
