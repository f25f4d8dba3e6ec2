#include "properties/attention/generate/directed.hpp"

#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/stages.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

void add_request(const Contract& contract, int q_len, int kv_len, Call& call) {
  if (!call.requests.empty() &&
      (!contract.has(Feature::several_requests) || std::ssize(call.requests) >= contract.max_batch))
    call.requests.pop_back();
  call.requests.push_back({.sequence = static_cast<int>(call.requests.size()),
                           .q_len = std::min(q_len, contract.max_q_len),
                           .kv_len = std::min(kv_len, contract.max_kv_len)});
}

void use_pages(const Contract& contract, Call& call) {
  if (!contract.has(Feature::paged)) return;
  call.placement.paging = Paging{.page_size = contract.page_sizes.nearest(16)};
  assign_pages_in_order(call);
}

/// Pads the rows of Q, K, V and the output, and keeps every stride aligned.
void pad_rows(const Contract& contract, Call& call) {
  const int unit = std::max(1, contract.alignment / element_bytes(call, Tensor::k));
  int extra = 0;
  for (const Tensor tensor : {Tensor::q, Tensor::k, Tensor::v, Tensor::out}) {
    const std::vector<Axis> axes = axes_of(call.placement, tensor);
    const bool of_v = contract.takes_as_mla(call) &&
                      (tensor == Tensor::out || (tensor == Tensor::v && !call.placement.fused_kv));
    int size = of_v ? call.heads.v_size : call.heads.qk_size;
    if (call.scaled && is_cache(tensor)) size = scaled_rows(call, tensor).stored_bytes();
    layout_of(call.placement, tensor).pad[axes[axes.size() - 2]] =
        round_up(size, unit) - size + (extra += unit);
  }
}

void move_far(const Contract& contract, Call& call) {
  constexpr std::int64_t kMark = std::int64_t{1} << 31;
  if (!contract.has(Feature::permuted_pages)) {
    pad_rows(contract, call);
    if (call.placement.form == Form::bhsd && !call.placement.paging) {
      call.placement.k.pad[Axis::head] = kMark / 2;
      call.heads.q = call.heads.kv = std::min(4, contract.max_heads);
      return;
    }
    call.placement.k.pad[call.placement.paging ? Axis::page : Axis::token] =
        call.placement.paging ? kMark / 2 : kMark / 16;
    return;
  }
  use_pages(contract, call);
  const std::int64_t pitch = geometry_of(call, extents_of(call), Tensor::k).strides[Axis::page];
  const auto far = static_cast<int>(std::min<std::int64_t>(ceil_div(kMark, pitch), INT32_MAX / 2 - 64));
  compact_pages(call, far);
  // An unsigned 32-bit offset wraps only at 2^32, so one page goes twice as far.
  call.requests.front().pages.back() += far;
  call.placement.paging->pool_pages += far;
}

void add_math(const Contract& contract, Feature feature, Call& call) {
  Options& options = call.options;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    if (feature_of(option) != feature) return;
    const auto example = static_cast<float>(option.example);
    if constexpr (Option<T, Slot>::kIsPerHead) {
      options.*option.member = {example, example + 1};
    } else {
      options.*option.member = static_cast<T>(example);
    }
  });
  switch (feature) {
    case Feature::top_left:
      options.causal = contract.has(Feature::causal);
      if (!options.causal) options.window_left = 3;
      return;
    case Feature::alibi: call.slopes = {0.5F, 0.125F}; return;
    case Feature::alibi_per_request:
      add_request(contract, 2, 9, call);
      call.requests.front().slopes = {0.5F, 0.125F};
      call.requests.back().slopes = {0.0625F, 1};
      return;
    case Feature::tree:
      options.alignment = Alignment::bottom_right;
      call.mask = tree_mask(0, {-1, 0, 0, 1, 0});
      return;
    case Feature::gqa:
      call.heads.kv = contract.max_heads >= 4 ? 2 : 1;
      call.heads.q = std::min(2 * call.heads.kv, contract.max_heads);
      return;
    default: return;
  }
}

void add_storage(const Contract& contract, Feature feature, Call& call) {
  const auto fp8 = [&]() -> Fp8& {
    return call.fp8 ? *call.fp8 : call.fp8.emplace(Fp8{contract.fp8_dtypes.members().front()});
  };
  switch (feature) {
    case Feature::fp8_kv: fp8(); return;
    case Feature::fp8_qkv: fp8().with_q = true; return;
    case Feature::descale:
      fp8().k_descale = {1.7F};
      fp8().v_descale = {0.3F};
      if (fp8().with_q) fp8().q_descale = {0.8F};
      return;
    case Feature::descale_per_head:
      fp8().k_descale = {1.7F, 0.6F};
      fp8().v_descale = {0.3F, 2.1F};
      return;
    case Feature::descale_per_request:
      add_storage(contract, Feature::descale, call);
      fp8().per_request = true;
      return add_request(contract, 2, 9, call);
    case Feature::mla: return make_mla(call);
    case Feature::mla_absorbed: return make_absorbed(contract, call);
    case Feature::cache_layout:
      use_pages(contract, call);
      if (const auto layouts = cache_layouts_for(contract, call); !layouts.empty())
        call.placement.cache = layouts.back();
      return;
    default: return;
  }
}

void add_placement(const Contract& contract, Feature feature, Call& call) {
  Placement& placement = call.placement;
  switch (feature) {
    case Feature::lse: placement.with_lse = true; return;
    case Feature::v_head_size: {
      const int smaller = contract.head_dims.nearest(1);
      call.heads.v_size =
          smaller < call.heads.qk_size ? smaller : contract.head_dims.nearest(limits::kHeadSize);
      return;
    }
    case Feature::packed: placement.paging.reset(); return;
    case Feature::paged: return use_pages(contract, call);
    case Feature::splits: placement.splits = std::min(2, contract.max_splits); return;
    case Feature::graph: placement.launch = Launch::graph; return;
    case Feature::stream: placement.launch = Launch::stream; return;
    case Feature::several_requests: return add_request(contract, 2, 9, call);
    case Feature::empty_requests:
      if (contract.lengths.has(LengthRule::same_q)) call.requests.clear();
      return add_request(contract, 0, contract.lengths.has(LengthRule::q_equals_kv) ? 0 : 9, call);
    case Feature::empty_batch:
      call.requests.front().q_len = 0;
      if (contract.lengths.has(LengthRule::q_equals_kv)) call.requests.front().kv_len = 0;
      return;
    case Feature::bool_mask: call.mask = Mask{}; return;
    case Feature::additive_mask: call.mask = Mask{.type = MaskType::same, .bias = 4}; return;
    case Feature::broadcast_mask:
      add_request(contract, 5, 37, call);
      call.mask = Mask{.type = contract.has(Feature::bool_mask) ? MaskType::boolean : MaskType::same,
                       .broadcast = {Axis::batch, Axis::head}};
      return;
    case Feature::append: call.append = true; return;
    case Feature::expired_pages: {
      const int two_pages = 2 * contract.page_sizes.nearest(16);
      Request& request = call.requests.front();
      request.kv_len = std::min(request.kv_len + two_pages, contract.max_kv_len);
      if (contract.has(Feature::window)) call.options.window_left = 3;
      if (!contract.has(Feature::window)) call.options.chunk = 7;
      use_pages(contract, call);
      placement.paging->expired = Expired::padding;
      return;
    }
    case Feature::rows_without_keys:
      if (call.lists) call.lists->empty_rows = true;
      if (contract.has(Feature::bool_mask)) {
        call.mask = Mask{.empty_rows = true};
        return;
      }
      call.options.causal = contract.has(Feature::causal);
      return add_request(contract, 3, contract.has(Feature::empty_requests) ? 0 : 1, call);
    case Feature::permuted_pages:
      use_pages(contract, call);
      compact_pages(call, 1);
      std::reverse(call.requests.front().pages.begin(), call.requests.front().pages.end());
      return;
    case Feature::shared_pages:
      use_pages(contract, call);
      call.requests.push_back(call.requests.front());
      call.requests.back().sequence = 1;
      call.requests.back().prefix = Prefix{0, call.requests.front().kv_len};
      return;
    case Feature::strides: return pad_rows(contract, call);
    case Feature::fused_kv:
      pad_rows(contract, call);
      placement.fused_kv = true;
      placement.v = {};
      return;
    case Feature::spare_tokens: placement.spare_tokens = 3; return;
    case Feature::seqused_q: placement.unused_rows = 3; return add_request(contract, 2, 9, call);
    case Feature::broadcast_kv: call.broadcast_kv = true; return;
    case Feature::far_offsets: return move_far(contract, call);
    default: return;
  }
}

}  // namespace

void add_feature(const Contract& contract, Feature feature, Call& call) {
  add_math(contract, feature, call);
  add_storage(contract, feature, call);
  if (kStageFeatures.has(feature)) add_stage(contract, feature, call);
  add_placement(contract, feature, call);
}

Call plain_call(const Contract& contract) { return call_with_lengths(contract, 5, 37); }

Call call_with_lengths(const Contract& contract, int q_len, int kv_len) {
  Call call;
  call.dtype = contract.dtypes.has(Dtype::bf16) ? Dtype::bf16 : contract.dtypes.members().front();
  const int heads = std::min(2, contract.max_heads);
  const int size = contract.head_dims.nearest(64);
  call.heads = {heads, heads, size, size};
  add_request(contract, q_len, kv_len, call);
  if (!contract.has(Feature::packed)) use_pages(contract, call);
  conform(call, contract);
  return call;
}

Case directed_case(const Contract& contract, Feature feature) {
  Call call = plain_call(contract);
  for (const auto& [one, other] : contract.only_with) {
    if (one == feature) add_feature(contract, other, call);
  }
  add_feature(contract, feature, call);
  conform(call, contract);
  return {{call}};
}

}  // namespace attnfuzz::attention
