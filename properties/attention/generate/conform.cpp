#include "properties/attention/generate/conform.hpp"

#include <algorithm>
#include <climits>
#include <numeric>

#include "problem/attention/features_used.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/generate/stages.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

/// Also unshares pages, which may hold different keys once lengths change or keys are appended.
void conform_paged_lengths(Call& call, const Contract& contract) {
  if (!contract.restricts_lengths() && !call.append) return;
  const std::vector<Request> before = call.requests;
  conform_lengths(call, contract);
  repair(call);
  if (call.append) call.broadcast_kv = false;
  if (call.requests != before || (call.append && !is_valid({{call}})))
    remove_feature(call, Feature::shared_pages);
}

/// A call that gains many heads this way loses rows, so that its Q stays affordable.
void conform_absorbed_heads(Call& call, const Contract& contract) {
  constexpr std::int64_t kMostRowsTimesHeads = 1 << 16;
  if (!call.v_in_k || contract.absorbed_heads.has(call.heads.q)) return;
  call.heads.q = contract.absorbed_heads.nearest(call.heads.q);
  const std::int64_t most = std::max<std::int64_t>(kMostRowsTimesHeads / call.heads.q, 1);
  call.requests.resize(std::min(std::ssize(call.requests), most));
  const auto rows = static_cast<int>(most / std::max<std::int64_t>(std::ssize(call.requests), 1));
  for (Request& request : call.requests) request.q_len = std::min(request.q_len, rows);
}

void add_required_storage(Call& call, const Contract& contract) {
  const Features always = contract.always;
  if (always.has(Feature::fp8_kv) && !call.fp8) call.fp8 = Fp8{contract.fp8_dtypes.members().front()};
  if (call.fp8 && needs_fp8_q(contract)) call.fp8->with_q = true;
  if (always.has(Feature::mla)) make_mla(call);
  if (always.has(Feature::mla_absorbed)) make_absorbed(contract, call);
  if (always.has(Feature::cache_layout) && call.placement.paging && !call.placement.cache) {
    const std::vector<CacheLayout> layouts = cache_layouts_for(contract, call);
    if (!layouts.empty()) call.placement.cache = layouts.front();
  }
}

/// FP8 and MLA have their own head sizes, so a call that gains or loses them may need other sizes.
void conform_head_sizes(Call& call, const Contract& contract) {
  if ((contract.features & Features{Feature::fp8_kv, Feature::mla, Feature::mla_absorbed}).empty() ||
      contract.takes_as_mla(call))
    return;
  const Heads before = call.heads;
  for (int* size : {&call.heads.qk_size, &call.heads.v_size})
    *size = contract.head_dims_for(call).nearest(*size);
  if (call.heads != before) remove_feature(call, Feature::strides);
}

}  // namespace

void remove_feature(Case& c, Feature feature, const Contract& contract) {
  remove_feature(c, feature);
  for (Call& call : c.calls) conform_head_sizes(call, contract);
}

void drop_oversized_layouts(Call& call, const Contract& contract) {
  if (!is_valid({{call}}) ||
      (!contract.has(Feature::far_offsets) && features_used(call).has(Feature::far_offsets)))
    remove_feature(call, Feature::strides);
}

bool needs_fp8_q(const Contract& contract) {
  const FeaturePair rule{Feature::fp8_kv, Feature::fp8_qkv};
  return contract.always.has(Feature::fp8_qkv) ||
         (contract.has(Feature::fp8_qkv) && std::ranges::count(contract.only_with, rule) > 0);
}

void make_mla(Call& call) {
  call.heads.qk_size = kMlaHeads.qk_size;
  call.heads.v_size = kMlaHeads.v_size;
  call.v_in_k = false;
}

void make_absorbed(const Contract& contract, Call& call) {
  const int heads = contract.has(Feature::gqa) ? call.heads.q : 1;
  call.heads = contract.absorbed_shape();
  call.heads.q = heads;
  call.v_in_k = true;
}

std::vector<CacheLayout> cache_layouts_for(const Contract& contract, const Call& call) {
  EnumSet<CacheLayout> layouts = contract.cache_layouts;
  if (call.v_in_k) layouts.set(CacheLayout::vllm_v0, false);
  return layouts.members();
}

void conform_lengths(Call& call, const Contract& contract, int longest_square) {
  using enum LengthRule;
  if (call.requests.empty()) return;
  const EnumSet<LengthRule> rules = contract.lengths;
  const auto longest = std::ranges::max_element(call.requests, {}, &Request::total_len);
  const int rows = longest->q_len;
  const int keys = longest->kv_len;
  const bool square = rules.has(q_equals_kv);
  const bool within = call.append || rules.has(q_within_kv) ||
                      (rules.has(same_q) && !rules.has(same_kv) && !contract.has(Feature::rows_without_keys));
  for (Request& request : call.requests) {
    if (rules.has(same_q)) request.q_len = rows;
    if (rules.has(same_kv) || (square && rules.has(same_q))) request.kv_len = keys;
    if (square) {
      request.kv_len = request.q_len =
          std::min({request.kv_len, std::max(request.q_len, longest_square), contract.max_q_len});
    } else if (within && rules.has(same_q) && !rules.has(same_kv)) {
      request.q_len = std::min(request.q_len, contract.max_kv_len);
      request.kv_len = std::max(request.kv_len, request.q_len);
    } else if (within) {
      request.q_len = std::min(request.q_len, request.kv_len);
    }
  }
  round_to_multiples(call, contract);
}

void round_to_multiples(Call& call, const Contract& contract) {
  if (!contract.has_length_multiples()) return;
  const auto rounded = [](int length, int multiple, int most) {
    return static_cast<int>(std::min<std::int64_t>(round_up(length, multiple), most - most % multiple));
  };
  const int both = std::lcm(contract.q_len_multiple, contract.kv_len_multiple);
  const bool is_square = contract.lengths.has(LengthRule::q_equals_kv);
  for (Request& request : call.requests) {
    if (is_square) {
      request.q_len = request.kv_len =
          rounded(request.q_len, both, std::min(contract.max_q_len, contract.max_kv_len));
      continue;
    }
    // A request that had no more rows than keys must not gain rows without keys.
    const bool is_within = request.q_len <= request.kv_len;
    request.q_len =
        rounded(request.q_len, contract.q_len_multiple,
                std::min(contract.max_q_len, is_within ? contract.max_kv_len / both * both : INT_MAX));
    request.kv_len = rounded(std::max(request.kv_len, is_within ? request.q_len : 0),
                             contract.kv_len_multiple, contract.max_kv_len);
  }
}

void conform_pairs(Call& call, const Contract& contract) {
  conform_stages(call, contract);
  // Fixing one pair can break a pair that was checked before it, so this repeats.
  for (std::size_t pass = 0; pass < contract.only_with.size() + contract.apart.size(); ++pass) {
    const Features before = features_used(call);
    for (const auto& [one, other] : contract.only_with) {
      if (const Features used = features_used(call); used.has(one) && !used.has(other))
        remove_feature(call, one);
    }
    for (const auto& [one, other] : contract.apart) {
      for (const Feature feature : {one, other}) {
        if (!contract.always.has(feature) && features_used(call).has_all({one, other}))
          remove_feature(call, feature);
      }
    }
    if (features_used(call) == before) break;
  }
  conform_head_sizes(call, contract);
}

void conform(Call& call, const Contract& contract) {
  Options& options = call.options;
  if (contract.always.has(Feature::causal)) options.causal = true;
  if (contract.always.has(Feature::top_left)) options.alignment = Alignment::top_left;
  if (contract.always.has(Feature::lse)) call.placement.with_lse = true;
  if (contract.always.has(Feature::append)) call.append = true;
  if (options.window_left >= 0) options.window_left = std::max(options.window_left, contract.min_window);
  call.placement.form = contract.form;
  add_required_storage(call, contract);
  conform_absorbed_heads(call, contract);
  conform_stages(call, contract);
  repair(call);
  // Removing one feature can add another. For example, a request without keys becomes one without rows.
  for (int pass = 0; pass < 2; ++pass) {
    conform_paged_lengths(call, contract);
    for (const Feature feature : unclaimed(contract, call).members()) remove_feature(call, feature);
    conform_pairs(call, contract);
  }
  if (contract.has_length_multiples()) conform_paged_lengths(call, contract);
  align_mask(contract, call);
}

}  // namespace attnfuzz::attention
