// Computes one row in plain fp64, with optional roundings at each stage. It has no bound, and judges nothing.
#pragma once

#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "oracle/attention/statistical/key_errors.hpp"

namespace attnfuzz::oracle {

/// Each function rounds one kind of intermediate number. By default nothing is rounded.
struct Roundings {
  using Rounding = std::function<double(double)>;
  static double exact(double value) { return value; }

  Rounding q = exact;
  Rounding k = exact;
  Rounding v = exact;
  Rounding dot = exact;
  Rounding score = exact;   ///< It applies after the scale, and after each later step.
  Rounding weight = exact;  ///< It applies before normalising.

  using Sum = double (*)(std::span<const double> terms);
  static double exact_sum(std::span<const double> terms) {
    return std::accumulate(terms.begin(), terms.end(), 0.0);
  }
  Sum over_columns = exact_sum;  ///< It adds the products of Q and K.
  Sum over_keys = exact_sum;     ///< It adds the products of the weights and V.

  // Q and K are multiplied by these before they are rounded, and the score is divided by them.
  double q_factor = 1;
  double k_factor = 1;
  double scale_error = 1;             ///< The factor by which a rounded scale differs from the true one.
  bool descales_first = false;        ///< K and V are descaled before they are rounded.
  bool sums_rounded_weights = false;  ///< The denominator adds the weights after their rounding.
};

struct PlainRow {
  // These have an entry for each key in the rule's range. A hidden key has the score minus infinity.
  std::vector<double> dots;
  std::vector<double> scores;
  std::vector<double> out;
  double denominator = 0;  ///< The sum of e^(score - largest score).
  double lse = 0;          ///< In base e, or 0 for a row without any weight.
  double largest_v = 0;    ///< In magnitude, among the visible keys.
};

PlainRow plain_row(const RowUnderTest& row, const Roundings& roundings = {});

}  // namespace attnfuzz::oracle
