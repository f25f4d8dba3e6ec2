#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/row_slices.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

/// Decodes one node of each request as a single token after the prefix and its ancestors, with no mask.
Call decode_along_path(Choices& choices, const Contract& contract, const Call& whole, int node) {
  Call call = whole;
  call.mask.reset();
  std::erase_if(call.requests, [&](const Request& request) { return request.q_len <= node; });
  for (Request& request : call.requests) {
    const int prefix = request.kv_len - request.q_len;
    for (int step = node; step >= 0; step = parent_in_tree(*whole.mask, request.sequence, step))
      request.path.insert(request.path.begin(), prefix + step);
    request.q_len = 1;
    request.kv_len = prefix + static_cast<int>(request.path.size());
  }
  conform(call, contract);
  if (call.placement.paging) draw_pages(choices, contract, call);
  return call;
}

Case draw_tree_paths(Choices& choices, const Contract& contract, Size largest) {
  // Options that depend on position are removed, because they use a node's index and not its depth.
  Contract plain = contract;
  plain.features = consistent(plain.features - kPositionalFeatures -
                              Features{Feature::rows_without_keys, Feature::far_offsets,
                                       Feature::shared_pages, Feature::bool_mask, Feature::additive_mask});
  Call whole = draw_small_call(choices, plain, std::min(largest, Size::small));
  const int nodes = std::min(choices.between(3, 7), contract.max_q_len);
  for (Request& request : whole.requests) request.q_len = std::min(nodes, request.kv_len);
  whole.mask = tree_mask(static_cast<std::uint32_t>(choices.below(1U << 16U)));
  conform(whole, plain);

  Case c{{whole}};
  for (int node = 1; whole.has_tree() && node < std::min(nodes, extents_of(whole).max_q_len); ++node) {
    const Case path{{decode_along_path(choices, plain, whole, node)}};
    // The contract's rules for lengths may forbid the path.
    if (is_valid(path) && !violation(contract, path)) c.calls.push_back(path.calls.front());
  }
  return c;
}

}  // namespace

extern const Property kTreePaths{"tree-paths",
                                 "each node of a draft tree equals plain decoding along its own path",
                                 1,
                                 {Feature::tree},
                                 draw_tree_paths,
                                 allows_bottom_right};

}  // namespace attnfuzz::attention
