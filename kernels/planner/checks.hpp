// Validates the planner's arguments. Each check returns success, or a refusal with its reason.
#pragma once

#include "attnfuzz/kernels/planner.hpp"

namespace attnfuzz::kernels::planning {

Status refuse(std::string reason);

/// The reason starts as in "cuts[2] is 7, ", and ends with `complaint`.
Status refuse_entry(const char* name, std::size_t index, std::int64_t value, const std::string& complaint);

Status check_at_least(const char* name, std::int64_t value, std::int64_t least);

/// Requires one length for each request, and none of them negative.
Status check_lengths(const char* name, Ints lengths, std::size_t requests);

/// Requires that no length is negative, and that the total number of tokens fits in an int.
Status check_tokens(const char* name, Ints q_lens, int padding_tokens);

/// Requires valid prefix sums: at least one entry, none negative, and none below the one before it.
Status check_starts(const char* name, Ints starts);

Status check_schedule(const Schedule& schedule, int threshold);

/// The lengths must have passed `check_tokens`, so that their sum cannot overflow.
int sum_of(Ints q_lens);

}  // namespace attnfuzz::kernels::planning
