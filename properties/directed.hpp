// Fixed, small cases that each make one feature matter.
#pragma once

#include "problem/case.hpp"
#include "problem/contract.hpp"

namespace attnfuzz {

/// The plainest call that the contract allows.
Call plain_call(const Contract& contract);

/// That call with one of the contract's features, set so that leaving it out would show.
Case directed_case(const Contract& contract, Feature feature);

}  // namespace attnfuzz
