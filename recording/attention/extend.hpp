// Joins the keys of k_extend and v_extend to those of the cache.
#pragma once

#include "recording/attention/lengths.hpp"

namespace attnfuzz::recording {

/// SGLang's extend kernel reads earlier keys from the cache, and the new ones from k_extend and v_extend.
/// This appends the new ones to each request, unless the cached keys already end with them.
void add_new_keys(const TensorsByRole& tensors, const Grid& q, Grid& k, Grid& v, Lengths& lengths,
                  Notes& notes);

}  // namespace attnfuzz::recording
