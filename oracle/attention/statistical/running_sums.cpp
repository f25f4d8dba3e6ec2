#include "oracle/attention/statistical/running_sums.hpp"

#include <algorithm>
#include <cmath>

#include "support/simd.hpp"

namespace attnfuzz::oracle {
namespace {

/// A run of equal terms may round either way, so the losses of different runs need not cancel. Each sum is
/// therefore divided into this many stretches, and each stretch's loss also counts as a random error.
constexpr std::int64_t kStretches = 16;

}  // namespace

RunningSums::RunningSums(const Accumulator& accumulator, std::span<const double> totals, std::int64_t terms,
                         double carried)
    : accumulator_(accumulator),
      carried_(carried),
      stretch_(terms / kStretches + 1),
      before_(totals.size()),
      after_(totals.begin(), totals.end()),
      forwards_{before_, before_, before_, before_, before_},
      backwards_(forwards_) {}

void RunningSums::add(std::span<const double> terms) {
  const auto follow = [terms, accumulator = accumulator_, carried = carried_](Order& order,
                                                                              const double* sums) {
    for (std::size_t c = 0; c < terms.size(); ++c) {
      const double size = std::abs(sums[c]) + carried;
      const double cut = std::copysign(accumulator.term_loss * size, terms[c]);
      order.sizes[c] += size;
      order.squares[c] += size * size;
      order.lost[c] += std::abs(terms[c]) <= accumulator.unit * size ? terms[c] : cut;
    }
  };
  vectorised([&] {
    for (std::size_t c = 0; c < terms.size(); ++c) after_[c] -= terms[c];
    follow(forwards_, before_.data());
    follow(backwards_, after_.data());
    for (std::size_t c = 0; c < terms.size(); ++c) before_[c] += terms[c];
  });
  if (++added_ % stretch_ != 0) return;
  for (Order* order : {&forwards_, &backwards_}) {
    for (std::size_t c = 0; c < terms.size(); ++c) {
      order->lost_before[c] += order->lost[c];
      order->lost_squares[c] += order->lost[c] * order->lost[c];
      order->lost[c] = 0;
    }
  }
}

double RunningSums::drift(std::size_t column) const {
  const auto in = [&](const Order& order) {
    return accumulator_.sum_loss * order.sizes[column] +
           std::abs(order.lost_before[column] + order.lost[column]);
  };
  return std::max(in(forwards_), in(backwards_));
}

double RunningSums::noise(std::size_t column) const {
  const auto in = [&](const Order& order) {
    // Each step rounds or truncates twice: once for the term and once for the result.
    const double steps = std::pow(2 * accumulator_.unit, 2) * order.squares[column];
    return std::sqrt(steps + order.lost_squares[column] + order.lost[column] * order.lost[column]);
  };
  return std::max(in(forwards_), in(backwards_));
}

}  // namespace attnfuzz::oracle
