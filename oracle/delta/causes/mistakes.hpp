// The known mistakes of kernels of the delta rule, as other ways to compute one head.
#pragma once

#include <functional>
#include <string>

#include "oracle/delta/compare.hpp"

namespace attnfuzz::oracle::linear {

/// The inputs as a mistaken kernel reads them, and what it then computes. The inputs give the bound.
struct Reading {
  Head head;
  Results results;
  std::optional<Results> got;  ///< If set, it replaces what the subject wrote.
};

struct Mistake {
  std::string name;
  std::string text;
  /// Returns nothing if the results would depend on memory that the oracle does not see.
  std::function<std::optional<Reading>(const Problem&, HeadId)> read;
};

/// The mistakes that could show in this call. Several may have one name, and then any of them will do.
std::vector<Mistake> mistakes_for(const Problem& problem);
/// The mistakes that concern only one token of one head, whose output is first wrong at `first_wrong`.
std::vector<Mistake> slips_for(const Problem& problem, HeadId id, int first_wrong);

}  // namespace attnfuzz::oracle::linear
