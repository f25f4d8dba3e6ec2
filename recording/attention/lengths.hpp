// Finds where each request's rows and keys lie in Q and K.
#pragma once

#include "recording/attention/tensors_by_role.hpp"
#include "recording/grid.hpp"

namespace attnfuzz::recording {

struct Lengths {
  Places q;
  Places kv;
  /// Whether the KV lengths may be the query lengths too. That is possible if Q is as long as a dense K and
  /// has no lengths of its own.
  bool may_count_rows = false;
  Places appended;  ///< Where each request's new keys lie in k_new, if there is one. `kv` counts them too.
};

/// Every place in the result lies within its grid. For an impossible length or page id, this throws an Error
/// that names the array and the entry.
Lengths find_lengths(const TensorsByRole& tensors, const Grid& q, const Grid& k, Notes& notes);

}  // namespace attnfuzz::recording
