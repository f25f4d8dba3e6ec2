// Chooses the rows for the second stage of the statistical test, and adds the results to a verdict.
#pragma once

#include "oracle/attention/judge.hpp"
#include "oracle/attention/statistical/screen.hpp"

namespace attnfuzz::oracle {

/// `verdict` is the bound's result, and must have no mismatch. `notes` are in the order of RowIndex. This
/// sets the mismatch if a row fails, counts a row as judged if it passes where zeros would fail, and records
/// a request that stays mostly unjudged.
void review_rows(const Problem& problem, std::span<const RequestOutputs> outputs, std::span<RowNote> notes,
                 const Method& method, Verdict& verdict);

}  // namespace attnfuzz::oracle
