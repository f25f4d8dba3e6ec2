// The exact value and the error bound that an oracle computes for one query row in one head.
#pragma once

#include <algorithm>
#include <cmath>
#include <compare>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "problem/result/verdict.hpp"
#include "support/anywhere.hpp"

namespace attnfuzz::oracle {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Identifies one query row in one head. Mismatches are reported in the order of these ids.
struct RowId {
  std::int64_t request = 0;
  std::int64_t row = 0;  ///< Within the request.
  int head = 0;

  auto operator<=>(const RowId&) const = default;
};

struct Element {
  double value = 0;
  /// The largest error that a correct kernel can have. It is infinite if such a kernel could overflow, or if
  /// the row reads an input that is not finite. In the second case `value` is meaningless.
  double bound = 0;
  /// False if the bound is so wide that passing it is no evidence of a correct kernel.
  bool judged = true;

  /// Returns the absolute error, which is zero between equal infinities and NaN if `got` is NaN.
  ATTNFUZZ_ANYWHERE double error(double got) const { return got == value ? 0 : std::abs(got - value); }
  ATTNFUZZ_ANYWHERE bool admits(double got) const { return error(got) <= bound || bound == kInfinity; }
};

/// Adds one element of a subject's output to the tally, and returns whether it is within its bound.
ATTNFUZZ_ANYWHERE bool count_in(Tally& tally, const Element& element, double got) {
  ++(element.judged ? tally.judged : tally.not_judged);
  if (!element.admits(got)) {
    ++tally.wrong;
    return false;
  }
  if (element.bound > 0 && element.bound < kInfinity)
    tally.worst_ratio = std::max(tally.worst_ratio, element.error(got) / element.bound);
  return true;
}

/// Does the same for a log-sum-exp, which the tally also counts separately.
ATTNFUZZ_ANYWHERE bool count_lse_in(Tally& tally, const Element& element, double got) {
  ++(element.judged ? tally.lse_judged : tally.lse_not_judged);
  return count_in(tally, element, got);
}

struct RowAnswer {
  RowId id;
  std::span<const Element> out;  ///< [heads.v_size]
  Element lse;                   ///< In the conventions of the problem's semantics.
  double largest_weight = 1;
};

struct OwnedAnswer {
  std::vector<Element> out;
  Element lse;
};

}  // namespace attnfuzz::oracle
