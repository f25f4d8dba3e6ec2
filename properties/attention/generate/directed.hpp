// Fixed, small cases that each make one feature matter.
#pragma once

#include "problem/attention/call.hpp"
#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// The plainest call that the contract allows.
Call plain_call(const Contract& contract);

/// Adds a feature to such a call, which must then be made to conform.
void add_feature(const Contract& contract, Feature feature, Call& call);

/// That call with one of the contract's features, set so that leaving it out would show.
Case directed_case(const Contract& contract, Feature feature);

/// Requests of consecutive lengths, with a mask and no other option. Each edge of the mask meets each place
/// in a tile, which is where a kernel decides to skip masking.
Case alignment_sweep(const Contract& contract, std::int64_t lap);

}  // namespace attnfuzz::attention
