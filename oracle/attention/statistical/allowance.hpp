// The errors that right rounding can plausibly give one row: "The limit" in docs/statistical-test.md.
#pragma once

#include <span>
#include <vector>

#include "oracle/attention/setting.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz::oracle {

/// A sum of independent roundings passes this many standard deviations with a chance below 10^-17.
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
  /// One rounding that moves the row by anything from -1 to 1 times `direction`.
  void add_random(std::span<const double> direction);
  /// The same for a single column.
  void add_random(std::size_t column, double half_width);
  /// Call it last. `gain` multiplies all errors, to cover a denominator that is too small.
  void finish(double gain);

  bool admits(std::span<const double> got) const;
  /// Measures an output that is not admitted.
  Excess excess(std::span<const double> got) const;
  /// How far one element can be from its exact value.
  double element_limit(std::size_t column, double got) const;

 private:
  double fixed_limit(std::size_t column, double got) const;
  /// The squared length, in standard deviations, of what the random errors must account for.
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
