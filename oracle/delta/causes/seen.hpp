// What a subject made of a call of the delta rule, and the tests of whether a hypothesis explains that.
#pragma once

#include <algorithm>

#include "oracle/delta/causes/mistakes.hpp"

namespace attnfuzz::oracle::linear {

struct SeenHead {
  HeadId id;
  Results got;
  Compared compared;

  bool is_wrong() const { return compared.mismatch.has_value(); }
  /// Returns the number of tokens if only a state is wrong.
  int first_wrong_token() const {
    const std::span ratios = compared.ratios.out.all();
    return static_cast<int>(std::ranges::find_if(ratios, [](double ratio) { return ratio > 1; }) -
                            ratios.begin());
  }
};

struct SeenCall {
  /// Of a large call it takes a sample of the heads, which includes that of `known`.
  SeenCall(const Problem& of, const std::optional<Mismatch>& known);

  const Sequence& sequence_of(const SeenHead& seen) const { return problem.sequences[seen.id.sequence]; }
  Head inputs_of(const SeenHead& seen) const { return read_head(problem, sequence_of(seen), seen.id.head); }

  const Problem& problem;
  std::vector<SeenHead> heads;  ///< The wrong ones come first.
};

/// The failing call, and then others that the same subject computed.
using SeenCalls = std::span<const SeenCall>;

/// Whether the subject's results are within the bound of what the mistake gives.
bool fits(const Mistake& mistake, const Problem& problem, const SeenHead& seen);
bool fits(const Mistake& mistake, SeenCalls calls);

/// Whether every head would pass under other rules of rounding. `widen` may also change the states' types.
bool passes_with(SeenCalls calls, const std::function<void(Problem&)>& widen);

/// The sum of the squared differences from the subject's results, in units of the roundoff of each one's
/// type. If `rounds` is set, `results` are first rounded to those types.
double distance_from(const SeenCall& call, const SeenHead& seen, const Results& results, bool rounds);

/// Whether a model of coarser arithmetic, which gave `modelled`, makes the very errors that the subject made.
/// That it allows errors of their size is not enough, because many mistakes are as small.
bool reproduces(const SeenCall& call, const SeenHead& seen, const Results& modelled);

}  // namespace attnfuzz::oracle::linear
