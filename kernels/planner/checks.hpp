// What the planner's functions refuse. Each check returns a refusal with its reason, or success.
#pragma once

#include "attnfuzz/kernels/planner.hpp"

namespace attnfuzz::kernels::planning {

Status refuse(std::string reason);

/// Such as "cuts[2] is 7, " and then the complaint.
Status refuse_entry(const char* name, std::size_t index, std::int64_t value, const std::string& complaint);

Status check_at_least(const char* name, std::int64_t value, std::int64_t least);

/// One length for each request, and none negative.
Status check_lengths(const char* name, Ints lengths, std::size_t requests);

/// That, and that all the tokens can be counted in an int.
Status check_tokens(const char* name, Ints q_lens, int padding_tokens);

/// Running sums: at least one, none negative, and never falling.
Status check_starts(const char* name, Ints starts);

Status check_schedule(const Schedule& schedule, int threshold);

/// Of lengths that have passed `check_tokens`.
int sum_of(Ints q_lens);

}  // namespace attnfuzz::kernels::planning
