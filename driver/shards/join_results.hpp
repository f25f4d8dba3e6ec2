// One subject's results in several shards, as one.
#pragma once

#include <span>
#include <string>

#include "problem/result/result.hpp"

namespace attnfuzz {

/// Adds to the devices that the result names, unless it is among them.
void add_device(SubjectResult& result, const std::string& device);

/// Adds up the counts, and keeps each fault once, as the lowest-numbered case showed it. The parts must be of
/// one subject, contract and seed, and there must be one. Their trouble is left out.
SubjectResult join_results(std::span<const SubjectResult> parts);

}  // namespace attnfuzz
