#pragma once

#include "problem/attention/call.hpp"
#include "problem/operation.hpp"

namespace attnfuzz::attention {

struct Case {
  std::vector<Call> calls;
  bool accuracy = false;  ///< If set, the errors of all calls together are compared with an ideal kernel's.

  bool operator==(const Case&) const = default;
};

/// Calls that use one set of buffers: the replays of a graph, or else a single call.
using CallGroup = std::span<const Call>;
std::vector<CallGroup> call_groups(const Case& c);

// problem/case.hpp describes these.
void members(Members& m, Case& c);
void validate(const Case& c);
bool is_valid(const Case& c);
Features features_used(const Case& c);
std::int64_t work_of(const Case& c);
std::vector<CallSizes> sizes_of(const Case& c);
std::vector<std::string> describe(const Case& c);

CallSizes sizes_of(const Call& call);
Configuration configuration_of(const Call& call);
std::vector<Configuration> configurations_in(const Case& c);

}  // namespace attnfuzz::attention
