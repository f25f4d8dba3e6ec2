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
};

/// Tracks one sum per column. A kernel may add the terms forwards or backwards, so it takes the worse order.
class RunningSums {
 public:
  /// Each sum has about `terms` terms. `carried` is the most that an accumulator holds before its first term.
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
  Order forwards_;
  Order backwards_;
};

}  // namespace attnfuzz::oracle
