#pragma once

#include "problem/backward/pass.hpp"

namespace attnfuzz::backward {

/// The passes run in order in one process. Several show whether a subject keeps state between calls.
struct Case {
  std::vector<Pass> calls;

  bool operator==(const Case&) const = default;
};

// problem/case.hpp describes these.
void members(Members& m, Case& c);
void validate(const Case& c);
Features features_used(const Case& c);
std::int64_t work_of(const Case& c);
std::vector<CallSizes> sizes_of(const Case& c);
std::vector<std::string> describe(const Case& c);
std::vector<Configuration> configurations_in(const Case& c);

/// The forward calls of the passes.
attention::Case forward_of(const Case& c);

}  // namespace attnfuzz::backward
