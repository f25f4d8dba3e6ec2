#include "problem/attention/contract.hpp"

#include <fmt/core.h>

#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"

namespace attnfuzz::attention {
namespace {

/// The first feature of each pair has no meaning without the second. A feature comes after its prerequisites.
constexpr std::array kPrerequisites = [] {
  using enum Feature;
  return std::array{FeaturePair{permuted_pages, paged},
                    FeaturePair{shared_pages, permuted_pages},
                    FeaturePair{shared_pages, several_requests},
                    FeaturePair{fused_kv, strides},
                    FeaturePair{alibi_per_request, alibi},
                    FeaturePair{right_window, window},
                    FeaturePair{expired_pages, permuted_pages},
                    FeaturePair{empty_batch, empty_requests},
                    FeaturePair{fp8_qkv, fp8_kv},
                    FeaturePair{descale, fp8_kv},
                    FeaturePair{descale_per_head, descale},
                    FeaturePair{cache_layout, paged},
                    FeaturePair{descale_per_request, descale},
                    FeaturePair{unsorted_lists, key_lists},
                    FeaturePair{list_gaps, key_lists},
                    FeaturePair{list_repeats, key_lists},
                    FeaturePair{topk_length, key_lists},
                    FeaturePair{topk_length_per_row, topk_length},
                    FeaturePair{block_lists, key_lists},
                    FeaturePair{max_logits, key_lists},
                    FeaturePair{rotary, append},
                    FeaturePair{rotary_interleaved, rotary},
                    FeaturePair{partial_rotary, rotary},
                    FeaturePair{cache_batch_idx, packed},
                    FeaturePair{cache_leftpad, packed}};
}();

Violation size_violation(const Contract& contract, const Call& call) {
  if (!contract.dtypes.has(call.dtype)) return fmt::format("\"dtypes\" lacks {}", name_of(call.dtype));
  if (call.fp8 && !contract.fp8_dtypes.has(call.fp8->dtype))
    return fmt::format("\"fp8_dtypes\" lacks {}", name_of(call.fp8->dtype));
  const Sizes& sizes = contract.head_dims_for(call);
  for (const int size : {call.heads.qk_size, call.heads.v_size}) {
    if (!sizes.has(size) && !contract.takes_as_mla(call))
      return fmt::format("\"{}head_dims\" lacks {}", &sizes == &contract.head_dims ? "" : "fp8_", size);
  }
  if (call.v_in_k && !contract.takes_as_mla(call))
    return fmt::format("\"mla_absorbed\" is for one KV head of {} and 512", contract.absorbed_size);
  if (call.v_in_k && !contract.absorbed_heads.has(call.heads.q))
    return fmt::format("\"absorbed_heads\" lacks {}", call.heads.q);
  const auto& paging = call.placement.paging;
  if (paging && !contract.page_sizes.has(paging->page_size))
    return fmt::format("\"page_sizes\" lacks {}", paging->page_size);
  const Extents extents = extents_of(call);
  const std::array<std::int64_t, kLimits.size()> sizes_used{
      extents.max_q_len, extents.max_kv_len, extents.batch, call.heads.q, call.placement.splits};
  for (std::size_t i = 0; i < kLimits.size(); ++i) {
    if (const int limit = contract.*kLimits[i].member; sizes_used[i] > limit)
      return fmt::format("\"{}\" is {}, and the case has {}", kLimits[i].key, limit, sizes_used[i]);
  }
  return std::nullopt;
}

/// `extents` cover all replays of the call's graph, because a dense tensor is padded to the largest.
Violation length_violation(const Contract& contract, const Call& call, const Extents& extents) {
  const Extents own = call.placement.form == Form::thd ? extents_of(call) : extents;
  EnumSet<LengthRule> broken;
  broken.set(LengthRule::same_kv, call.placement.spare_keys > 0 || call.placement.left_pad > 0);
  broken.set(LengthRule::some_request, call.requests.empty());
  for (const Request& request : call.requests) {
    if (request.q_len % contract.q_len_multiple != 0)
      return fmt::format("\"q_len_multiple\" is {}", contract.q_len_multiple);
    if (request.kv_len % contract.kv_len_multiple != 0 ||
        call.placement.spare_keys % contract.kv_len_multiple != 0)
      return fmt::format("\"kv_len_multiple\" is {}", contract.kv_len_multiple);
    if (request.q_len != own.max_q_len) broken.set(LengthRule::same_q);
    if (request.kv_len != own.max_kv_len) broken.set(LengthRule::same_kv);
    if (request.q_len != request.kv_len) broken.set(LengthRule::q_equals_kv);
    if (request.q_len > request.kv_len) broken.set(LengthRule::q_within_kv);
  }
  broken = broken & contract.lengths;
  return broken.empty() ? Violation{} : "\"lengths\" has " + broken.text();
}

Violation option_violation(const Contract& contract, const Call& call, Features used) {
  for (const auto& [one, other] : contract.apart) {
    if (used.has_all({one, other}))
      return fmt::format("\"apart\" has {} and {}", name_of(one), name_of(other));
  }
  for (const auto& [one, other] : contract.only_with) {
    if (used.has(one) && !used.has(other))
      return fmt::format("\"only_with\" has {} and {}", name_of(one), name_of(other));
  }
  if (call.options.window_left >= 0 && call.options.window_left < contract.min_window)
    return fmt::format("\"min_window\" is {}", contract.min_window);
  if (const Dtype dtype = dtype_of(call, Tensor::mask);
      dtype != call.dtype && !contract.mask_dtypes.has(dtype))
    return fmt::format("\"mask_dtypes\" lacks {}", name_of(dtype));
  if (!contract.nonpositive_scale && call.options.scale.value_or(1) <= 0)
    return "\"nonpositive_scale\" is false";
  return std::nullopt;
}

Violation stage_violation(const Contract& contract, const Call& call) {
  if (call.scaled && std::ranges::count(contract.scaled_formats, call.scaled->format) == 0)
    return fmt::format("\"scaled_formats\" lacks {}", text_of(call.scaled->format));
  if (!call.lists) return std::nullopt;
  const KeyLists& lists = *call.lists;
  if (!contract.list_widths.has(lists.width)) return fmt::format("\"list_widths\" lacks {}", lists.width);
  if (lists.has_blocks() && std::ranges::count(contract.list_blocks, lists.block) == 0)
    return fmt::format("\"list_blocks\" lacks [{}, {}]", lists.block.rows, lists.block.keys);
  if (!contract.any_invalid_index && lists.invalid != InvalidEntry::minus_one)
    return "\"any_invalid_index\" is false";
  return std::nullopt;
}

Violation layout_violation(const Contract& contract, const Call& call, const Extents& extents) {
  if (!contract.strided_lse && call.placement.lse != Layout{}) return "\"strided_lse\" is false";
  if (const auto& cache = call.placement.cache; cache && !contract.cache_layouts.has(*cache))
    return fmt::format("\"cache_layouts\" lacks {}", name_of(*cache));
  for (const Tensor tensor : tensors_of(call)) {
    if (tensor == Tensor::lse || (is_cache(tensor) && call.placement.cache)) continue;
    const Geometry geometry = geometry_of(call, extents, tensor);
    // The default dense layout is allowed for every claimed head size, even if its rows are unaligned.
    if (layout_of(call.placement, tensor) == Layout{} && !(call.placement.fused_kv && is_cache(tensor)))
      continue;
    if (Violation found = stride_violation(contract, name_of(tensor), geometry, element_bytes(call, tensor)))
      return found;
  }
  return std::nullopt;
}

Features unclaimed_among(Features used, const Contract& contract, const Call& call) {
  if (call.v_in_k || contract.takes_as_mla(call)) used.set(Feature::v_head_size, false);
  return used - contract.features - Features{Feature::mla};
}

Violation call_violation(const Contract& contract, const Call& call, const Extents& extents) {
  if (call.placement.form != contract.form)
    return fmt::format("\"form\" is {}, and the case has {}", name_of(contract.form),
                       name_of(call.placement.form));
  const Features used = features_used(call);
  if (Violation found =
          feature_violation(contract, kExpectedFeatures, used, unclaimed_among(used, contract, call)))
    return found;
  if (Violation found = size_violation(contract, call)) return found;
  if (Violation found = length_violation(contract, call, extents)) return found;
  if (Violation found = option_violation(contract, call, used)) return found;
  if (Violation found = stage_violation(contract, call)) return found;
  if (!contract.any_unused_memory && call.placement.unused != Filler::loud)
    return "\"any_unused_memory\" is false";
  if (const auto& paging = call.placement.paging) {
    if (!contract.any_table_padding && paging->padding != TablePadding::spare_page)
      return "\"any_table_padding\" is false";
    if (!contract.strided_table && paging->table_pad > 0) return "\"strided_table\" is false";
  }
  return layout_violation(contract, call, extents);
}

}  // namespace

bool Contract::takes_as_mla(const Call& call) const {
  if (!call.v_in_k) return has(Feature::mla) && have_same_sizes(call.heads, kMlaHeads);
  return has(Feature::mla_absorbed) && have_same_sizes(call.heads, absorbed_shape()) && call.heads.kv == 1;
}

Features unclaimed(const Contract& contract, const Call& call) {
  return unclaimed_among(features_used(call), contract, call);
}

Features consistent(Features features) {
  using enum Feature;
  if (!features.has(paged)) features.set(packed);
  for (const auto& [feature, needed] : kPrerequisites) {
    if (!features.has(needed)) features.set(feature, false);
  }
  if (!features.has(window) && !features.has(chunk)) features.set(expired_pages, false);
  if (!features.has(bool_mask) && !features.has(additive_mask)) features.set(broadcast_mask, false);
  if (!features.has(permuted_pages) && !features.has(strides)) features.set(far_offsets, false);
  return features;
}

Features with_prerequisites(const Contract& contract, Features features) {
  for (Features before; features != before;) {
    before = features;
    for (const auto pairs : {std::span<const FeaturePair>(kPrerequisites), std::span(contract.only_with)}) {
      for (const auto& [feature, needed] : pairs) {
        if (features.has(feature)) features.set(needed);
      }
    }
  }
  return features;
}

bool accuracy_applies(const Contract& contract) {
  if (!(contract.always & kStageFeatures).empty()) return false;
  if (std::max(contract.q_len_multiple, contract.kv_len_multiple) > kAccuracyKeys / 4) return false;
  const EnumSet<Step> harmless = EnumSet{Step::approx_tanh, Step::tf32, Step::bf16_operands} |
                                 (contract.always.has(Feature::fp8_kv) ? EnumSet<Step>{} : kFp8Steps);
  return harmless.has_all(contract.arithmetic.steps) && contract.max_kv_len >= kFewestAccuracyKeys &&
         (!contract.lengths.has(LengthRule::q_equals_kv) || contract.max_q_len >= kFewestAccuracyKeys) &&
         (contract.dtypes.has(Dtype::fp16) || contract.dtypes.has(Dtype::bf16));
}

Violation violation(const Contract& contract, const Case& c) {
  const bool coarse_fp8 =
      c.accuracy && !(contract.arithmetic.steps & kFp8Steps).empty() && features_used(c).has(Feature::fp8_kv);
  if (coarse_fp8 || (c.accuracy && !accuracy_applies(contract)))
    return "\"arithmetic\" has steps that an ideal kernel does not take";
  for (const CallGroup group : call_groups(c)) {
    const Extents extents = extents_of(group);
    for (const Call& call : group) {
      if (Violation found = call_violation(contract, call, extents)) return found;
    }
  }
  return std::nullopt;
}

Exclusions exclusions_of(const Contract& stated, const Contract& found) {
  using enum Feature;
  // These are the options that a library may have, as opposed to variants of them or ways to lay out memory.
  constexpr Features kMainOptions =
      (kMathFeatures - Features{alibi_per_request, descale}) |
      Features{lse,           v_head_size, paged, splits,    graph,     append, bool_mask,
               additive_mask, fp8_kv,      mla,   key_lists, scaled_kv, rotary};
  Exclusions excluded;
  if (stated.unstated.has(Probed::features)) {
    const Features tried = ((kMainOptions | kMathFeatures) - kOptInFeatures) | stated.also_probed;
    // A function whose diagonal is a guess cannot be asked for the other one.
    const Features unasked = stated.guesses.has(Guess::diagonal) ? Features{top_left} : Features{};
    excluded.refused.features =
        tried - unasked - stated.not_probed - stated.claimed_if_right - found.features;
  }
  excluded.unclaimed.features =
      (kMainOptions | stated.claimed_if_right) - found.features - excluded.refused.features;
  exclude_types_and_sizes(stated, found, excluded);
  if (found.has(paged))
    excluded.side(stated.unstated.has(Probed::page_sizes)).page_sizes =
        found.page_sizes.lacking({1, 16, 32, 64, 128, 256});

  for (const auto& [key, limit, most] : kLimits) excluded.add_limit(key, found.*limit, most);
  excluded.add_limit("q_len_multiple", found.q_len_multiple, 1);
  excluded.add_limit("kv_len_multiple", found.kv_len_multiple, 1);
  excluded.add_limit("min_window", found.min_window, 0);
  if (!found.lengths.empty()) excluded.limits.push_back("lengths " + found.lengths.text());
  excluded.add_basic_limits(found, consistent(found.features | kExpectedFeatures) & kExpectedFeatures);
  for (const auto& [one, other] : found.apart)
    excluded.limits.push_back(fmt::format("{} never with {}", name_of(one), name_of(other)));
  for (const auto& [one, other] : found.only_with)
    excluded.limits.push_back(fmt::format("{} only with {}", name_of(one), name_of(other)));
  return excluded;
}

}  // namespace attnfuzz::attention
