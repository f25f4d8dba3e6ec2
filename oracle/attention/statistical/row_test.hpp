// The second stage of the statistical test, which follows the roundings of one row through its keys.
#pragma once

#include <optional>

#include "oracle/attention/judge.hpp"
#include "oracle/attention/statistical/key_errors.hpp"

namespace attnfuzz::oracle {

/// Returns nothing if the row has no keys, or its scores are too uncertain for the test to apply.
std::optional<Allowance> allowance_for(const RowUnderTest& row, Correlation correlation);

/// The row as the call states it.
RowUnderTest stated_row(const Problem& problem, const RowId& id);

/// What a kernel gave for one row.
std::vector<double> given_row(const Problem& problem, std::span<const RequestOutputs> outputs,
                              const RowId& id);

}  // namespace attnfuzz::oracle
