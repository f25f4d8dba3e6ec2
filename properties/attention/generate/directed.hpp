// Directed cases are small, fixed cases that each make one feature affect the result.
#pragma once

#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// The simplest call that the contract allows.
Call plain_call(const Contract& contract);
/// The same with other lengths, as far as the contract allows them.
Call call_with_lengths(const Contract& contract, int q_len, int kv_len);

/// Adds a feature to a plain call. The caller must then call conform().
void add_feature(const Contract& contract, Feature feature, Call& call);

/// A plain call with one of the contract's features, set so that ignoring the feature gives a wrong result.
Case directed_case(const Contract& contract, Feature feature);

}  // namespace attnfuzz::attention
