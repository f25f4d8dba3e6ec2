// Chooses the rows that take the second stage of the statistical test, and completes a verdict with the
// result.
#pragma once

#include "oracle/attention/judge.hpp"
#include "oracle/attention/statistical/screen.hpp"

namespace attnfuzz::oracle {

/// `verdict` holds what the bound found, which must be no mismatch, and `notes` are in the order of RowIndex.
/// It sets the mismatch if a row fails. It also counts the rows that pass a test which zeros would fail as
/// judged, and names a request that stays mostly unjudged.
void review_rows(const Problem& problem, std::span<const RequestOutputs> outputs, std::span<RowNote> notes,
                 int threads, Verdict& verdict);

}  // namespace attnfuzz::oracle
