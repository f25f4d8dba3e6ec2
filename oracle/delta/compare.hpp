// Compares what a subject wrote for one head with the exact results.
#pragma once

#include "oracle/delta/allowance.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz::oracle::linear {

/// A row fails the statistical test if its error is more than this many standard deviations.
inline constexpr double kDeviations = 3;

/// One head of one sequence. `sequence` is an index into Problem::sequences.
struct HeadId {
  std::size_t sequence = 0;
  int head = 0;

  bool operator==(const HeadId&) const = default;
};

struct Compared {
  Tally tally;
  /// The first element outside its bound or, if there is none, the first row that fails the statistical test.
  /// Its `request` and `head` are not set.
  std::optional<Mismatch> mismatch;
  std::size_t snapshot = 0;  ///< If the mismatch is in a state, this says in which.
  /// For each row, its largest error over its limit, or ErrorMap::kNotJudged.
  Results ratios;
  double worst_deviation = 0;  ///< The largest error of a row, in standard deviations.
};

/// Passes the head if any way of rounding that the problem allows explains all of `got`. Otherwise it reports
/// on the way that leaves the fewest errors.
Compared compare(const Problem& problem, const Sequence& sequence, const Head& head, const Results& exact,
                 const Results& got);

/// The heads to judge, in order. If `budget` steps of a state's element do not cover them all, they are a
/// sample.
std::vector<HeadId> heads_to_judge(const Problem& problem, std::int64_t budget);

}  // namespace attnfuzz::oracle::linear
