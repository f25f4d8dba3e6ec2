// Joins one subject's results from several shards.
#pragma once

#include <span>
#include <string>

#include "problem/result/result.hpp"

namespace attnfuzz {

/// Adds every count of `part` to `sum`, and every remark that `sum` lacks.
void add_counts_and_remarks(SubjectResult& sum, const SubjectResult& part);

/// Adds a device to the result's list of devices, unless it is already there.
void add_device(SubjectResult& result, const std::string& device);

/// Adds up the counts, and keeps one finding for each fault, from the lowest-numbered case. There must be at
/// least one part, and all must have the same subject, contract and seed. Their `trouble` is dropped.
SubjectResult join_results(std::span<const SubjectResult> parts);

}  // namespace attnfuzz
