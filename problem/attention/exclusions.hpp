#pragma once

#include "problem/contract.hpp"
#include "problem/result/scope.hpp"

namespace attnfuzz {

/// What a run under the contract `found` leaves out. `stated` is that contract as it was before probing, and
/// `refused` holds the features that probing tried in vain.
Exclusions exclusions_of(const Contract& stated, const Contract& found, Features refused);

}  // namespace attnfuzz
