// The second stage of the statistical test, which models the roundings of one row key by key.
#pragma once

#include <optional>

#include "oracle/attention/judge.hpp"
#include "oracle/attention/statistical/key_errors.hpp"

namespace attnfuzz::oracle {

/// Returns nothing if the row has no keys, or its scores are too uncertain for the test to apply.
std::optional<Allowance> allowance_for(const RowUnderTest& row, Correlation correlation);

/// Returns the row as the call specifies it, under no hypothesis.
RowUnderTest stated_row(const Problem& problem, const RowId& id);

/// Reads one row of the kernel's output.
std::vector<double> output_row(const Problem& problem, std::span<const RequestOutputs> outputs,
                               const RowId& id);

}  // namespace attnfuzz::oracle
