// Cutting Q and K into requests.
#pragma once

#include "recording/grid.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::recording {

struct Lengths {
  Places q;
  Places kv;
  /// Q has a row for each slot of a dense K, and no lengths of its own. The keys' lengths could count its
  /// rows.
  bool may_count_rows = false;
};

/// Every place lies within its grid. Throws an Error that names the array, and the entry, that is impossible.
Lengths find_lengths(const TensorsByRole& cast, const Grid& q, const Grid& k, Notes& notes);

}  // namespace attnfuzz::recording
