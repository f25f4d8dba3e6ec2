#include "problem/attention/features_used.hpp"

#include <algorithm>

#include "problem/attention/stages.hpp"

namespace attnfuzz {
namespace {

bool has_row_without_keys(const Options& options, const Request& request) {
  const auto sees_none = [&](int row) {
    const KeysSeen keys = keys_seen(options, request, row);
    return keys.first >= keys.end;
  };
  return request.q_len > 0 && (sees_none(0) || sees_none(request.q_len - 1));
}

bool mask_empties_a_row(const Call& call) {
  if (call.has_tree())
    return std::ranges::any_of(call.requests, [](const Request& r) { return r.q_len > r.kv_len; });
  const Extents extents = extents_of(call);
  const int heads = call.mask->broadcast.has(Axis::head) ? 1 : call.heads.q;
  for (const Request& request : call.requests) {
    for (int row = 0; row < request.q_len; ++row) {
      const auto [first, end] = keys_seen(call.options, request, row);
      for (int head = 0; head < heads; ++head) {
        const MaskRow mask = mask_row(call, extents, request, head, row);
        std::int64_t key = mask.own_key() >= first && mask.own_key() < end ? mask.own_key() : first;
        while (key < end && mask.hides(static_cast<int>(key))) ++key;
        if (key >= end) return true;
      }
    }
  }
  return false;
}

bool lists_empty_a_row(const Call& call) {
  const Options& options = call.options;
  const bool hides_keys =
      options.causal || options.window_left >= 0 || options.window_right >= 0 || options.chunk > 0;
  // A list that is not empty names its first row's own key.
  if (!call.lists->empty_rows && (call.lists->block.rows == 1 || !hides_keys)) return false;
  for (const Request& request : call.requests) {
    KeyList list;
    for (int row = 0; row < request.q_len; ++row) {
      if (row % call.lists->block.rows == 0) list = key_list(call, request, row / call.lists->block.rows);
      if (listed_keys(call, request, row, list).empty()) return true;
    }
  }
  return false;
}

Features request_features(const Call& call) {
  Features used;
  used.set(Feature::permuted_pages, !pages_in_order(call.requests));
  bool any_row = false;
  for (const Request& request : call.requests) {
    any_row = any_row || request.q_len > 0;
    if (request.q_len == 0 || request.kv_len == 0) used.set(Feature::empty_requests);
    if (has_row_without_keys(call.options, request)) used.set(Feature::rows_without_keys);
    if (call.placement.paging && expired_pages(call, request) > 0) used.set(Feature::expired_pages);
  }
  const auto pages = used.has(Feature::permuted_pages) ? sorted_pages(call) : std::vector<std::int32_t>{};
  used.set(Feature::shared_pages, std::adjacent_find(pages.begin(), pages.end()) != pages.end());
  used.set(Feature::several_requests, call.requests.size() > 1);
  used.set(Feature::empty_batch, !any_row);
  return used;
}

Features placement_features(const Call& call) {
  const Placement& placement = call.placement;
  Features used{placement.paging ? Feature::paged : Feature::packed};
  used.set(Feature::lse, placement.with_lse);
  used.set(Feature::spare_tokens, placement.spare_tokens > 0);
  used.set(Feature::seqused_q, placement.unused_rows > 0);
  used.set(Feature::splits, placement.splits > 0);
  used.set(Feature::stream, placement.launch == Launch::stream);
  used.set(Feature::graph, placement.launch == Launch::graph);
  used.set(Feature::fused_kv, placement.fused_kv);
  used.set(Feature::cache_layout, placement.cache.has_value());
  used.set(Feature::broadcast_kv, call.broadcast_kv);
  if (placement.fused_kv || (placement.paging && placement.paging->table_pad > 0)) used.set(Feature::strides);
  const Extents extents = extents_of(call);
  for (const Tensor tensor : tensors_of(call)) {
    if (layout_of(placement, tensor) != Layout{}) used.set(Feature::strides);
    if (geometry_of(call, extents, tensor).span > std::int64_t{1} << 30) used.set(Feature::far_offsets);
  }
  return used;
}

Features fp8_features(const Fp8& fp8) {
  Features used{Feature::fp8_kv};
  used.set(Feature::fp8_qkv, fp8.with_q);
  for (const auto descale : kDescales) {
    if (!(fp8.*descale).empty()) used.set(Feature::descale);
    if ((fp8.*descale).size() > 1) used.set(Feature::descale_per_head);
  }
  used.set(Feature::descale_per_request, fp8.per_request && used.has(Feature::descale));
  return used;
}

}  // namespace

Features features_used(const Call& call) {
  Features used =
      request_features(call) | placement_features(call) | features_used(call.options) | stage_features(call);
  used.set(Feature::alibi, !call.slopes.empty() || call.has_request_slopes());
  used.set(Feature::alibi_per_request, call.has_request_slopes());
  used.set(Feature::gqa, call.heads.group() > 1);
  used.set(Feature::append, call.append);
  used.set(Feature::tree, call.has_tree());
  if (call.mask && !call.has_tree()) {
    used.set(call.mask->type == MaskType::boolean ? Feature::bool_mask : Feature::additive_mask);
    used.set(Feature::broadcast_mask, !call.mask->broadcast.empty());
  }
  if (call.mask && mask_empties_a_row(call)) used.set(Feature::rows_without_keys);
  if (call.lists && lists_empty_a_row(call)) used.set(Feature::rows_without_keys);
  if (call.fp8) used = used | fp8_features(*call.fp8);
  used.set(Feature::mla, !call.v_in_k && have_same_sizes(call.heads, kMlaHeads));
  used.set(Feature::mla_absorbed, call.v_in_k);
  used.set(Feature::v_head_size, call.heads.v_size != call.heads.qk_size);
  return used;
}

}  // namespace attnfuzz
