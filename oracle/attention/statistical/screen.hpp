// The first stage of the statistical test (docs/internals/statistical-test.md), which runs on every row along
// with the bound. It clears a row whose error is no more than one rounding of its weights and one of its
// output.
#pragma once

#include <bit>

#include "oracle/answer.hpp"
#include "oracle/attention/bound/rounding.hpp"

namespace attnfuzz::oracle {

/// The error expected from all roundings except that of the output, relative to the row's RMS value.
constexpr double screen_share(const Setting& setting) {
  const Arithmetic& arithmetic = setting.arithmetic;
  const double scores =
      arithmetic.steps.has(Step::narrow_scores) ? roundoff(setting.working(setting.q), arithmetic) : 0;
  return weight_roundoff(setting) + q_error(setting) + scores + 64 * kEpsilon;
}

/// The largest error of the final rounding that produced `got`, if `got` is a normal number.
ATTNFUZZ_ANYWHERE double last_rounding(double got, double roundoff) {
  constexpr std::uint64_t kExponent = 0x7ffULL << 52U;
  return roundoff * std::bit_cast<double>(std::bit_cast<std::uint64_t>(got) & kExponent);
}

/// The screen's result for one row in one head, which the second stage reads.
struct RowNote {
  /// The row's error as a multiple of what the screen allows. It is 0 for a row with an infinite bound.
  float suspicion = 0;
  std::uint16_t not_judged = 0;  ///< Elements of the output that the bound did not judge.
  std::uint16_t unbounded = 0;   ///< Those of them whose bound is infinite.
  /// Whether many elements contribute to the row's norm, so that a test of the row also judges each one.
  bool is_even = false;
};

/// Sums over the elements of a row. Each is measured in units of its own bound, so that a large column does
/// not hide the errors of a small one. An error counts only beyond what the output's last rounding explains.
struct RowErrors {
  /// A single element's error may be this many times the RMS error that the screen allows.
  static constexpr double kPeak = 3;

  double squared_errors = 0;
  double largest_error = 0;
  double values = 0;
  double squared_values = 0;
  int columns = 0;
  int not_judged = 0;
  int unbounded = 0;

  ATTNFUZZ_ANYWHERE void add(const Element& element, double got, double out_roundoff) {
    not_judged += element.judged ? 0 : 1;
    unbounded += element.bound == kInfinity ? 1 : 0;
    // An element that must be exactly zero says nothing about rounding.
    if (element.bound == kInfinity || (element.judged && element.value == 0)) return;
    const double unit = 1 / element.bound;
    const double error = std::max(element.error(got) - last_rounding(got, out_roundoff), 0.0) * unit;
    const double value = std::abs(element.value) * unit;
    *this += {error * error, error, value, value * value, 1};
  }

  ATTNFUZZ_ANYWHERE RowErrors& operator+=(const RowErrors& other) {
    squared_errors += other.squared_errors;
    largest_error = std::max(largest_error, other.largest_error);
    values += other.values;
    squared_values += other.squared_values;
    columns += other.columns;
    not_judged += other.not_judged;
    unbounded += other.unbounded;
    return *this;
  }

  ATTNFUZZ_ANYWHERE RowNote note(const Setting& setting, double largest_weight) const {
    RowNote note{0, static_cast<std::uint16_t>(not_judged), static_cast<std::uint16_t>(unbounded)};
    if (unbounded > 0 || squared_errors + squared_values == 0) return note;
    const double squares =
        std::max(squared_errors, largest_error * largest_error * columns / (kPeak * kPeak));
    // The roundings of many small weights average out, which leaves at most this share of the worst case.
    const double averaged = largest_weight * columns;
    const double allowed = std::min(screen_share(setting) * screen_share(setting) * squared_values, averaged);
    note.suspicion = squares > 0 ? static_cast<float>(std::min(std::sqrt(squares / allowed), 1e30)) : 0;
    // This ratio is 0.64 for normally distributed values, and 1 / columns if one element dominates.
    note.is_even = squared_values > 0 && values * values >= squared_values * columns / 4;
    return note;
  }
};

}  // namespace attnfuzz::oracle
