// The features that a call can use, a contract can claim and a run counts. docs/contract.md describes each.
#pragma once

#include "support/enums.hpp"

namespace attnfuzz {

enum class Feature {
  // These change the answer.
  causal,
  top_left,
  window,
  scale,
  softcap,
  temperature,
  alibi,
  alibi_per_request,
  sinks,
  gqa,
  // These are counted wherever a case uses them.
  right_window,
  lse,
  v_head_size,
  packed,
  paged,
  splits,
  graph,
  several_requests,
  empty_requests,
  empty_batch,
  rows_without_keys,
  permuted_pages,
  shared_pages,
  strides,
  fused_kv,
  broadcast_kv,
  far_offsets,
  stream,
  bool_mask,
  additive_mask,
  broadcast_mask,
  append,
  expired_pages,
  // These are a batch planner's.
  planner,
  reorder,
  uniform,
  prompt_phase,
  padding,
  micro_batches,
  // Of these, the first three change the answer. A run takes its directed cases in the order of this list.
  chunk,
  tree,
  descale,
  descale_per_head,
  fp8_kv,
  fp8_qkv,
  mla,
  mla_absorbed,
  cache_layout,
  // These are a merge's.
  merge,
  one_empty,
  both_empty,
  plus_infinity,
  dirty_empty,
  fp32_partials,
};

constexpr auto names(Feature) {
  // clang-format off
  return std::array{"causal", "top_left", "window", "scale", "softcap", "temperature", "alibi",
                    "alibi_per_request", "sinks", "gqa", "right_window", "lse", "v_head_size", "packed",
                    "paged", "splits", "graph", "several_requests", "empty_requests", "empty_batch",
                    "rows_without_keys", "permuted_pages", "shared_pages", "strides", "fused_kv",
                    "broadcast_kv", "far_offsets", "stream", "bool_mask", "additive_mask", "broadcast_mask",
                    "append", "expired_pages", "planner", "reorder", "uniform", "prompt_phase", "padding",
                    "micro_batches", "chunk", "tree", "descale", "descale_per_head", "fp8_kv", "fp8_qkv", "mla",
                    "mla_absorbed", "cache_layout",
                    "merge", "one_empty", "both_empty", "plus_infinity", "dirty_empty", "fp32_partials"};
  // clang-format on
}

using Features = EnumSet<Feature>;

/// The features whose absence gives another answer.
inline constexpr Features kMathFeatures{
    Feature::causal,  Feature::top_left,    Feature::window, Feature::scale,
    Feature::softcap, Feature::temperature, Feature::alibi,  Feature::alibi_per_request,
    Feature::sinks,   Feature::gqa,         Feature::chunk,  Feature::tree,
    Feature::descale};

inline constexpr Features kPlannerFeatures{Feature::planner,      Feature::reorder, Feature::uniform,
                                           Feature::prompt_phase, Feature::padding, Feature::micro_batches};

/// Those that only a merge has, and all that it can have.
inline constexpr Features kOnlyInMerges{Feature::merge,         Feature::one_empty,   Feature::both_empty,
                                        Feature::plus_infinity, Feature::dirty_empty, Feature::fp32_partials};
inline constexpr Features kMergeFeatures =
    kOnlyInMerges | Features{Feature::lse, Feature::empty_batch, Feature::strides, Feature::stream};

}  // namespace attnfuzz
