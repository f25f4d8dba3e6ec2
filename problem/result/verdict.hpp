// What the oracle says of one call's outputs.
#pragma once

#include <cstdint>
#include <optional>

#include "support/enums.hpp"

namespace attnfuzz {

enum class Output { out, lse, max_logits, state, dq, dk, dv, dsinks, dmask };
constexpr auto names(Output) {
  return std::array{"output", "lse", "max_logits", "final_state", "dq", "dk", "dv", "dsinks", "dmask"};
}
/// How a report names it.
constexpr std::string_view symbol_of(Output output) {
  return std::array{"O", "LSE", "max_logits", "S", "dQ", "dK", "dV", "dSinks", "dMask"}.at(
      static_cast<std::size_t>(output));
}
constexpr bool is_gradient(Output output) { return output >= Output::dq; }
/// Whether the tensor has a row for each key instead of each query.
constexpr bool is_of_keys(Output output) { return output == Output::dk || output == Output::dv; }

/// A row that fails the statistical test: every element is within its bound, but the row's error is far
/// larger than correct rounding gives. Each figure is a root mean square over the row's columns.
struct Excess {
  double error = 0;
  double typical = 0;  ///< The error that correct rounding typically gives.
  double limit = 0;    ///< The largest error that the test accepts.
};

/// An element outside its bound. `exact` and `bound` come from the multiprecision oracle. If `excess` is set,
/// the whole row is at fault instead, and the element is the one with the row's largest error.
struct Mismatch {
  Output output = Output::out;
  std::int64_t request = 0;
  std::int64_t row = 0;  ///< Within the request.
  int head = 0;
  int column = 0;  ///< 0 for the log-sum-exp.
  double got = 0;
  double exact = 0;
  double bound = 0;
  std::optional<Excess> excess;
};

/// Such as "row 0, head 0, column 1: got 0, exact 0.0588 +/- 0.0007". `row` is the operation's word for a
/// row.
std::string describe(const Mismatch& mismatch, const char* row, bool unwritten);

/// Counts of elements, of the output and the log-sum-exp together.
struct Tally {
  std::int64_t judged = 0;
  /// Elements whose bound is too wide to tell anything. They still fail if they lie outside it.
  std::int64_t not_judged = 0;
  std::int64_t wrong = 0;
  /// The largest ratio of error to bound among the elements that passed.
  double worst_ratio = 0;
  /// The parts of `judged` and `not_judged` that belong to the log-sum-exp.
  std::int64_t lse_judged = 0;
  std::int64_t lse_not_judged = 0;
  /// The part of `judged` that only the statistical test could judge. Only the delta rule counts it.
  std::int64_t by_statistics = 0;

  constexpr std::int64_t output_judged() const { return judged - lse_judged; }
  constexpr std::int64_t output_not_judged() const { return not_judged - lse_not_judged; }

  constexpr Tally& operator+=(const Tally& other) {
    judged += other.judged;
    not_judged += other.not_judged;
    wrong += other.wrong;
    lse_judged += other.lse_judged;
    lse_not_judged += other.lse_not_judged;
    by_statistics += other.by_statistics;
    if (other.worst_ratio > worst_ratio) worst_ratio = other.worst_ratio;
    return *this;
  }
};

/// A request in which most elements of the output could not be judged.
struct UnjudgedRequest {
  std::int64_t request = 0;
  std::int64_t elements = 0;
  std::int64_t not_judged = 0;
  /// Those of `not_judged` that have no finite bound, because an input is not finite or a sum could overflow.
  std::int64_t unbounded = 0;
};

struct Verdict {
  Tally tally;
  /// This is set exactly when `tally.wrong` is not 0. It is the first wrong element by request, row and head,
  /// with a row's output before its log-sum-exp. If no element is wrong, it is the worst row that fails the
  /// statistical test.
  std::optional<Mismatch> mismatch;
  /// The first request that is mostly unjudged. If there is one, the lack of a mismatch is too little
  /// evidence for a pass.
  std::optional<UnjudgedRequest> unjudged;
};

}  // namespace attnfuzz
