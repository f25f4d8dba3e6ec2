// The features that a call can use, a contract can claim and a run counts. See docs/reference/contract.md.
#pragma once

#include <algorithm>

#include "problem/attention/options.hpp"

namespace attnfuzz {

// clang-format off
/// Each feature that code refers to by name. A run takes its directed cases in this order.
#define ATTNFUZZ_FEATURES(X) \
  X(causal) X(top_left) X(window) X(scale) X(softcap) X(temperature) X(alibi) X(alibi_per_request) \
  X(sinks) X(gqa) X(right_window) X(lse) X(v_head_size) X(packed) X(paged) X(splits) X(graph) \
  X(several_requests) X(empty_requests) X(empty_batch) X(rows_without_keys) X(permuted_pages) \
  X(shared_pages) X(strides) X(fused_kv) X(broadcast_kv) X(far_offsets) X(stream) X(bool_mask) \
  X(additive_mask) X(broadcast_mask) X(append) X(expired_pages) X(planner) X(reorder) X(uniform) \
  X(prompt_phase) X(padding) X(micro_batches) X(chunk) X(tree) X(descale) X(descale_per_head) X(fp8_kv) \
  X(fp8_qkv) X(mla) X(mla_absorbed) X(cache_layout) X(merge) X(one_empty) X(both_empty) X(plus_infinity) \
  X(dirty_empty) X(fp32_partials) X(spare_tokens) X(seqused_q) X(backward) X(strided_dout) \
  X(broadcast_dout) X(strided_gradients) X(dlse) X(dmask) X(deterministic) X(descale_per_request) \
  X(key_lists) X(unsorted_lists) X(list_gaps) X(list_repeats) X(topk_length) X(topk_length_per_row) X(block_lists) \
  X(max_logits) X(scaled_kv) X(rotary) X(rotary_interleaved) X(partial_rotary) X(cache_batch_idx) \
  X(cache_leftpad) \
  X(delta) X(initial_state) X(final_state) X(channel_gate) X(softplus_gate) X(bounded_gate) X(strong_decay) \
  X(growing_state) X(l2norm) X(beta_sigmoid) X(negative_eigenvalues) X(narrow_gate) X(wide_beta) \
  X(narrow_state) X(v_first) X(state_pool) X(pooled_prefill) X(drafts) X(null_slots) X(has_initial_state) \
  X(padded_slots)
#define ATTNFUZZ_ENUMERATOR(name) name,
#define ATTNFUZZ_NAME(name) #name,
// clang-format on

/// An option's feature needs no enumerator. If it has none, it gets the next number after them.
enum class Feature { ATTNFUZZ_FEATURES(ATTNFUZZ_ENUMERATOR) };

inline constexpr auto kFeatureNames = [] {
  constexpr auto kAll = [] {
    std::array<const char*, 1024> all{ATTNFUZZ_FEATURES(ATTNFUZZ_NAME)};
    for_each_option([&](const OptionInfo& option) {
      *std::ranges::find_if(all, [&](const char* name) {
        return !name || std::string_view(name) == option.feature;
      }) = option.feature;
    });
    return all;
  }();
  std::array<const char*, std::ranges::find(kAll, nullptr) - kAll.begin()> listed{};
  std::copy_n(kAll.begin(), listed.size(), listed.begin());
  return listed;
}();
constexpr const auto& names(Feature) { return kFeatureNames; }

using Features = EnumSet<Feature>;

inline constexpr Features kPlannerFeatures{Feature::planner,      Feature::reorder, Feature::uniform,
                                           Feature::prompt_phase, Feature::padding, Feature::micro_batches};
inline constexpr Features kOnlyInMerges{Feature::merge,         Feature::one_empty,   Feature::both_empty,
                                        Feature::plus_infinity, Feature::dirty_empty, Feature::fp32_partials};
inline constexpr Features kMergeFeatures =
    kOnlyInMerges | Features{Feature::lse, Feature::empty_batch, Feature::strides, Feature::stream};
inline constexpr Features kOnlyInBackward{
    Feature::backward, Feature::strided_dout, Feature::broadcast_dout, Feature::strided_gradients,
    Feature::dlse,     Feature::dmask,        Feature::deterministic};
/// The features of problem/attention/stages.hpp.
inline constexpr Features kStageFeatures =
    Features::where([](Feature f) { return f >= Feature::key_lists && f <= Feature::cache_leftpad; });
inline constexpr Features kOnlyInDelta =
    Features::where([](Feature f) { return f >= Feature::delta && f <= Feature::padded_slots; });
inline constexpr Features kDeltaFeatures = kOnlyInDelta | Features{Feature::scale,
                                                                   Feature::gqa,
                                                                   Feature::v_head_size,
                                                                   Feature::packed,
                                                                   Feature::several_requests,
                                                                   Feature::empty_requests,
                                                                   Feature::strides,
                                                                   Feature::far_offsets,
                                                                   Feature::stream};
inline constexpr Features kAttentionFeatures = Features::where([](Feature) { return true; }) -
                                               kPlannerFeatures - kOnlyInMerges - kOnlyInBackward -
                                               kOnlyInDelta;

}  // namespace attnfuzz
