// Models the error of a long sum that is rounded or truncated at each step. See
// docs/internals/statistical-test.md.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace attnfuzz::oracle {

/// The precision of a kernel's accumulator. Each figure is relative to the running sum.
struct Accumulator {
  double unit = 0;       ///< A term below this may be lost entirely.
  double term_loss = 0;  ///< A larger term loses this on average.
  double sum_loss = 0;   ///< The sum itself loses this on average, for each term.
  double term_gain = 0;  ///< A term gains at most this on average, if the accumulator rounds to nearest.
};

/// The error of one sum.
struct SumError {
  double below = 0;  ///< How far below its exact value the sum can drift.
  double above = 0;  ///< How far above it.
  double noise = 0;  ///< The half-width of the part that is random.
};

/// Tracks one sum per column. A kernel may add the terms forwards or backwards, so it takes the worse order.
class RunningSums {
 public:
  /// Each sum has about `terms` terms. `carried` is the most that an accumulator holds before its first term.
  RunningSums(const Accumulator& accumulator, std::span<const double> totals, std::int64_t terms,
              double carried = 0);

  /// Takes the next term of each sum.
  void add(std::span<const double> terms);

  SumError error(std::size_t column) const;

 private:
  struct Order {
    std::vector<double> sizes;         ///< The sum of the running sum's magnitudes.
    std::vector<double> squares;       ///< The sum of its squares.
    std::vector<double> lost;          ///< The signed losses of the terms in the current stretch.
    std::vector<double> lost_before;   ///< The sum of that over the earlier stretches.
    std::vector<double> lost_squares;  ///< The sum of its squares.
  };

  Accumulator accumulator_;
  double carried_;
  std::int64_t stretch_;
  std::int64_t added_ = 0;
  std::vector<double> before_;
  std::vector<double> after_;
  std::vector<double> before_stretch_;
  std::vector<int>
      rises_;  ///< The number of whole stretches over which each sum rose, less those where it fell.
  Order forwards_;
  Order backwards_;
};

}  // namespace attnfuzz::oracle
