#include "oracle/attention/statistical/running_sums.hpp"

#include <algorithm>
#include <cmath>

#include "support/simd.hpp"

namespace attnfuzz::oracle {
namespace {

/// Each sum is divided into this many stretches. If it rises in some and falls in others, their losses cancel
/// only in some orders of summation, so each stretch's loss also counts as a random error.
constexpr std::int64_t kStretches = 16;

}  // namespace

RunningSums::RunningSums(const Accumulator& accumulator, std::span<const double> totals, std::int64_t terms,
                         double carried)
    : accumulator_(accumulator),
      carried_(carried),
      stretch_(terms / kStretches + 1),
      before_(totals.size()),
      after_(totals.begin(), totals.end()),
      before_stretch_(before_),
      rises_(totals.size()),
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
  for (std::size_t c = 0; c < terms.size(); ++c)
    rises_[c] +=
        static_cast<int>(before_[c] > before_stretch_[c]) - static_cast<int>(before_[c] < before_stretch_[c]);
  before_stretch_ = before_;
  for (Order* order : {&forwards_, &backwards_}) {
    for (std::size_t c = 0; c < terms.size(); ++c) {
      order->lost_before[c] += order->lost[c];
      order->lost_squares[c] += order->lost[c] * order->lost[c];
      order->lost[c] = 0;
    }
  }
}

SumError RunningSums::error(std::size_t column) const {
  double drift = 0;
  double gain = 0;
  double steps = 0;
  double stretches = 0;
  for (const Order* order : {&forwards_, &backwards_}) {
    const double lost = order->lost[column];
    const double sizes = order->sizes[column];
    drift = std::max(drift, accumulator_.sum_loss * sizes + std::abs(order->lost_before[column] + lost));
    gain = std::max(gain, accumulator_.term_gain * sizes);
    // Each step rounds or truncates twice: once for the term and once for the result.
    steps = std::max(steps, std::pow(2 * accumulator_.unit, 2) * order->squares[column]);
    stretches = std::max(stretches, order->lost_squares[column] + lost * lost);
  }
  if (std::abs(rises_[column]) < added_ / stretch_) return {drift, drift, std::sqrt(steps + stretches)};
  // Truncation can only shrink a sum that moves the same way in every stretch, however the kernel orders or
  // splits the keys. Splits that are shorter than a stretch may move the other way, but they lose little.
  const double shrinks = std::max(drift, gain);
  const double grows = gain + drift / kStretches;
  return rises_[column] > 0 ? SumError{shrinks, grows, std::sqrt(steps)}
                            : SumError{grows, shrinks, std::sqrt(steps)};
}

}  // namespace attnfuzz::oracle
