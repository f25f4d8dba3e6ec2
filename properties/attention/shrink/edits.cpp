#include "properties/attention/shrink/edits.hpp"

#include <algorithm>
#include <climits>
#include <unordered_set>

#include "problem/attention/features_used.hpp"
#include "problem/attention/option_features.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/shrink/stage_edits.hpp"

namespace attnfuzz::attention {
namespace {

void resize_per_head(std::vector<float>& values, int heads) {
  const std::size_t known = values.size();
  if (known == 0) return;
  values.resize(heads);
  for (std::size_t i = known; i < values.size(); ++i) values[i] = values[i % known];
}

void repair_layout(const std::vector<Axis>& axes, Layout& layout) {
  for (const Axis axis : every<Axis>()) {
    if (std::ranges::count(axes, axis) == 0) {
      layout.pad[axis] = 0;
      std::erase(layout.order, axis);
    } else if (!layout.order.empty() && std::ranges::count(layout.order, axis) == 0) {
      layout.order.insert(layout.order.begin(), axis);
    }
  }
  if (layout.order == axes) layout.order.clear();
}

std::int32_t fresh_page(Paging& paging) { return paging.pool_pages < INT_MAX ? paging.pool_pages++ : 0; }

void unshare_pages(Call& call) {
  std::unordered_set<std::int32_t> seen;
  for (Request& request : call.requests) {
    for (std::int32_t& page : request.pages) {
      if (!seen.insert(page).second) page = fresh_page(*call.placement.paging);
    }
  }
}

void bring_near(Call& call) {
  constexpr std::int64_t kFar = 1 << 20;
  if (call.placement.paging) compact_pages(call, 0);
  for (const Tensor tensor : every<Tensor>()) {
    Layout& layout = layout_of(call.placement, tensor);
    for (std::int64_t& pad : layout.pad.values) pad = pad < kFar ? pad : 0;
    if (layout.offset >= kFar) layout.offset = 0;
  }
}

void fill_empty_requests(Call& call) {
  if (call.requests.empty()) call.requests.emplace_back();
  for (Request& request : call.requests) {
    request.q_len = std::max(request.q_len, 1);
    request.kv_len = std::max(request.kv_len, 1);
  }
}

void remove_strides(Placement& placement) {
  placement.fused_kv = false;
  for (const Tensor tensor : every<Tensor>()) layout_of(placement, tensor) = {};
  if (placement.paging) placement.paging->table_pad = 0;
}

void give_every_row_keys(Call& call) {
  for (Request& request : call.requests) request.q_len = std::min(request.q_len, request.kv_len);
  if (call.lists) {
    call.lists->empty_rows = false;
    for (const Feature mask : {Feature::window, Feature::chunk}) {
      if (features_used(call).has(Feature::rows_without_keys)) turn_off(call.options, mask);
    }
  }
  if (!call.mask || call.has_tree()) return;
  call.mask->empty_rows = false;
  if (features_used(call).has(Feature::rows_without_keys)) call.mask->pattern = MaskPattern::none;
}

void remove_storage(Call& call, Feature feature) {
  switch (feature) {
    case Feature::fp8_kv: call.fp8.reset(); return;
    case Feature::fp8_qkv:
      call.fp8->with_q = false;
      call.fp8->q_descale.clear();
      return;
    case Feature::descale:
    case Feature::descale_per_head:
      for (const auto member : kDescales) {
        std::vector<float>& descales = (*call.fp8).*member;
        descales.resize(feature == Feature::descale || descales.empty() ? 0 : 1);
      }
      return;
    case Feature::mla:
    case Feature::mla_absorbed:
      call.heads.qk_size = call.heads.v_size = kMlaHeads.v_size;
      call.v_in_k = false;
      return;
    case Feature::cache_layout: call.placement.cache.reset(); return;
    case Feature::descale_per_request: call.fp8->per_request = false; return;
    default: return remove_stage(call, feature);
  }
}

/// Removes the settings that conflict with a named cache layout, or with a V inside K.
void repair_cache(Call& call) {
  Placement& placement = call.placement;
  if (!placement.paging || (call.v_in_k && placement.cache == CacheLayout::vllm_v0)) placement.cache.reset();
  if (placement.cache) placement.k = {};
  if (placement.cache || call.v_in_k) {
    placement.fused_kv = false;
    placement.v = {};
  }
  if (call.v_in_k) call.append = false;
  for (const auto member : kDescales) {
    if (call.fp8 && ((*call.fp8).*member).size() > 1) resize_per_head((*call.fp8).*member, call.heads.kv);
  }
}

void remove_unrepaired(Call& call, Feature feature) {
  turn_off(call.options, feature);
  Placement& placement = call.placement;
  switch (feature) {
    case Feature::alibi:
    case Feature::alibi_per_request:
      if (call.has_request_slopes()) call.slopes = call.requests.front().slopes;
      if (feature == Feature::alibi) call.slopes.clear();
      for (Request& request : call.requests) request.slopes.clear();
      return;
    case Feature::gqa: call.heads.q = call.heads.kv; return;
    case Feature::lse: placement.with_lse = false; return;
    case Feature::v_head_size:
      call.heads.v_size = call.heads.qk_size;
      call.v_in_k = false;
      return;

    case Feature::paged: placement.paging.reset(); return;
    case Feature::splits: placement.splits = 0; return;
    case Feature::graph:
    case Feature::stream: placement.launch = Launch::default_stream; return;
    case Feature::several_requests: call.requests.resize(1); return;
    case Feature::empty_requests:
    case Feature::empty_batch: return fill_empty_requests(call);
    case Feature::rows_without_keys: return give_every_row_keys(call);
    case Feature::permuted_pages: return assign_pages_in_order(call);
    case Feature::shared_pages: return unshare_pages(call);
    case Feature::strides: return remove_strides(placement);
    case Feature::fused_kv:
      placement.fused_kv = false;
      placement.v = placement.k;
      return;
    case Feature::broadcast_kv: call.broadcast_kv = false; return;
    case Feature::far_offsets: return bring_near(call);
    case Feature::tree:
    case Feature::bool_mask:
    case Feature::additive_mask: call.mask.reset(); return;
    case Feature::broadcast_mask:
      call.mask->broadcast = {};
      call.mask->broadcasting = Broadcasting::size_one;
      return;
    case Feature::append: call.append = false; return;
    case Feature::spare_tokens: placement.spare_tokens = 0; return;
    case Feature::seqused_q: placement.unused_rows = 0; return;
    case Feature::expired_pages: placement.paging->expired = Expired::kept; return;
    default: return remove_storage(call, feature);
  }
}

}  // namespace

void repair(Call& call) {
  Placement& placement = call.placement;
  repair_cache(call);
  repair_stages(call);
  if (call.has_tree() && call.options.alignment == Alignment::top_left) call.mask.reset();
  resize_per_head(call.slopes, call.heads.q);
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    if constexpr (Option<T, Slot>::kIsPerHead) resize_per_head(call.options.*option.member, call.heads.q);
  });
  for (Request& request : call.requests) {
    resize_per_head(request.slopes, call.heads.q);
    if (std::ssize(request.path) > request.kv_len) request.path.clear();
    const std::size_t needed = placement.paging ? pages_needed(request, placement.paging->page_size) : 0;
    while (request.pages.size() < needed) request.pages.push_back(fresh_page(*placement.paging));
    request.pages.resize(needed);
  }
  if (!placement.with_lse) placement.lse = {};
  if (!call.mask) placement.mask = {};
  if (!call.append) placement.k_new = placement.v_new = {};
  if (placement.paging) placement.spare_keys = 0;
  for (const Tensor tensor : every<Tensor>())
    repair_layout(axes_of(placement, tensor), layout_of(placement, tensor));
}

void remove_feature(Call& call, Feature feature) {
  if (!features_used(call).has(feature)) return;
  remove_unrepaired(call, feature);
  repair(call);
}

void remove_feature(Case& c, Feature feature) {
  for (Call& call : c.calls) remove_feature(call, feature);
  share_pools(c);
}

void compact_pages(Call& call, int first) {
  std::vector<std::int32_t> used = sorted_pages(call);
  used.erase(std::unique(used.begin(), used.end()), used.end());
  for (Request& request : call.requests) {
    for (std::int32_t& page : request.pages) {
      page =
          first + static_cast<std::int32_t>(std::lower_bound(used.begin(), used.end(), page) - used.begin());
    }
  }
  call.placement.paging->pool_pages = std::max(first, 1) + static_cast<int>(used.size());
}

void share_pools(Case& c) {
  for (const CallGroup group : call_groups(c)) {
    int pool = 0;
    for (const Call& call : group)
      pool = std::max(pool, call.placement.paging ? call.placement.paging->pool_pages : 0);
    for (Call& call : std::span(c.calls).subspan(group.data() - c.calls.data(), group.size())) {
      if (call.placement.paging) call.placement.paging->pool_pages = pool;
    }
  }
}

}  // namespace attnfuzz::attention
