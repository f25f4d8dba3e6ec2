// The contract that `list` and `contract` print.
#pragma once

#include "driver/subjects/find_subjects.hpp"

namespace attnfuzz::driver {

/// Returns the complete contract. For a subject that cannot run on this machine it returns the stated one,
/// and says on standard error what is missing from it.
Contract shown_contract(const Options& options, const FoundSubjects& found, const Subject& subject);

}  // namespace attnfuzz::driver
