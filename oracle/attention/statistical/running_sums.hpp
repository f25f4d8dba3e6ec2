// The error of a long sum that is rounded or cut as it grows: "Running sums" in docs/statistical-test.md.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace attnfuzz::oracle {

/// How a kernel's accumulator loses digits. Each figure is a share of the running sum.
struct Accumulator {
  double unit = 0;       ///< A term below this may be lost whole.
  double term_loss = 0;  ///< A larger term loses this on average.
  double sum_loss = 0;   ///< The sum itself loses this on average, for each term.
};

/// Follows several sums at once, both from the first term to the last and in the opposite order.
class RunningSums {
 public:
  /// Each sum has about so many `terms`. `carried` is what each accumulator may hold before its first term.
  RunningSums(const Accumulator& accumulator, std::span<const double> totals, std::int64_t terms,
              double carried = 0);

  /// Takes the next term of each sum.
  void add(std::span<const double> terms);

  /// The part of the error that does not average out.
  double drift(std::size_t column) const;
  /// The half-width of the rest, which is random.
  double noise(std::size_t column) const;

 private:
  struct Order {
    std::vector<double> sizes;         ///< The sum of the running sum's magnitudes.
    std::vector<double> squares;       ///< The sum of its squares.
    std::vector<double> lost;          ///< What the terms of the present stretch lose, with their signs.
    std::vector<double> lost_before;   ///< The sum of that over the earlier stretches.
    std::vector<double> lost_squares;  ///< The sum of its squares.
  };

  Accumulator accumulator_;
  double carried_;
  std::int64_t stretch_;
  std::int64_t added_ = 0;
  std::vector<double> before_;
  std::vector<double> after_;
  Order forwards_;
  Order backwards_;
};

}  // namespace attnfuzz::oracle
