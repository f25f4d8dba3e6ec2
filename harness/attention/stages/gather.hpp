// Turns a call with stages into the plain attention that the oracle judges.
#pragma once

#include "harness/attention/logical.hpp"
#include "problem/attention/stages.hpp"

namespace attnfuzz {

/// A sparse call in which each query row has become a request of its own, whose keys are those of its list.
struct Gathered {
  Call call;
  LogicalInputs inputs;
  bool do_masks_hide_keys = false;
};

/// The keys that a request's row attends to, given its list.
using KeysOfRow = std::function<std::vector<int>(const Request& request, int row, const KeyList& list)>;

/// Without `keys_of`, each row gets its listed_keys().
Gathered gathered(const Call& call, const LogicalInputs& inputs, const KeysOfRow& keys_of = nullptr);
/// Changes a place in the gathered call into the same place in `call`.
void scatter(const Call& call, std::int64_t& request, std::int64_t& row);

/// Tells the bound of the roundings that the call's stages allow.
Semantics with_stages(Semantics semantics, const Call& call, const LogicalInputs& inputs);

}  // namespace attnfuzz
