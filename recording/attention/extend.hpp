// SGLang's extend kernel takes each request's earlier keys from the cache, and its rows' own keys apart.
#pragma once

#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

/// Puts k_extend and v_extend, if there are any, after the keys that the table lists, unless those end with
/// them already.
void add_new_keys(const TensorsByRole& cast, Arrangement& call);

}  // namespace attnfuzz::recording
