// What the oracles say of one row in one head.
#pragma once

#include <algorithm>
#include <cmath>
#include <compare>
#include <cstdint>
#include <limits>
#include <span>

#include "problem/result/verdict.hpp"
#include "support/anywhere.hpp"

namespace attnfuzz::oracle {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Ordered as mismatches are reported.
struct RowId {
  std::int64_t request = 0;
  std::int64_t row = 0;  ///< Within the request.
  int head = 0;

  auto operator<=>(const RowId&) const = default;
};

struct Element {
  double value = 0;
  /// How far a right kernel can be from `value`. Infinite where it could overflow, or where the row reads an
  /// input that is not finite; `value` means nothing in the second case.
  double bound = 0;
  /// Whether lying within the bound tells anything.
  bool judged = true;

  /// Zero between equal infinities, and NaN for NaN.
  ATTNFUZZ_ANYWHERE double error(double got) const { return got == value ? 0 : std::abs(got - value); }
  ATTNFUZZ_ANYWHERE bool admits(double got) const { return error(got) <= bound || bound == kInfinity; }
};

/// Counts an element of a subject's output, and says whether it passed.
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

/// The same for a log-sum-exp, which is also counted by itself.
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

}  // namespace attnfuzz::oracle
