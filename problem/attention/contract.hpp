// What an attention kernel promises to handle. docs/reference/contract.md describes the JSON form.
#pragma once

#include <optional>
#include <vector>

#include "problem/attention/case.hpp"
#include "problem/attention/option_features.hpp"
#include "problem/attention/stages.hpp"
#include "problem/attention/validate.hpp"

namespace attnfuzz::attention {

/// Ways in which two calls can differ and still compute the same rows.
enum class Variation { repeat, page_order, layout, batch, splits };
constexpr auto names(Variation) { return std::array{"repeat", "page_order", "layout", "batch", "splits"}; }

/// The features that a subject has unless its contract lists them under "without".
inline constexpr Features kExpectedFeatures{
    Feature::several_requests, Feature::empty_requests, Feature::empty_batch,   Feature::rows_without_keys,
    Feature::permuted_pages,   Feature::shared_pages,   Feature::strides,       Feature::fused_kv,
    Feature::far_offsets,      Feature::stream,         Feature::unsorted_lists};

/// A subject that does not know these features would ignore them instead of refusing the call. So they are
/// probed only if its contract asks for that.
inline constexpr Features kOptInFeatures =
    features_of_options([](const OptionInfo& option) { return option.is_opt_in; }) |
    (kStageFeatures - kExpectedFeatures) |
    Features{Feature::descale_per_request,
             Feature::graph,
             Feature::bool_mask,
             Feature::additive_mask,
             Feature::broadcast_mask,
             Feature::append,
             Feature::expired_pages,
             Feature::tree,
             Feature::descale,
             Feature::descale_per_head,
             Feature::fp8_kv,
             Feature::fp8_qkv,
             Feature::mla,
             Feature::mla_absorbed,
             Feature::cache_layout,
             Feature::spare_tokens,
             Feature::seqused_q};

/// The features that a contract can list under "always".
inline constexpr Features kMayBeRequired{
    Feature::causal,       Feature::top_left,  Feature::lse,         Feature::append,
    Feature::fp8_kv,       Feature::fp8_qkv,   Feature::mla,         Feature::mla_absorbed,
    Feature::cache_layout, Feature::key_lists, Feature::topk_length, Feature::topk_length_per_row,
    Feature::block_lists,  Feature::scaled_kv};

/// What a subject may demand of the lengths in a call.
enum class LengthRule { same_q, same_kv, q_equals_kv, q_within_kv, some_request };
constexpr auto names(LengthRule) {
  return std::array{"same_q", "same_kv", "q_equals_kv", "q_within_kv", "some_request"};
}

/// What a function's parameter names leave open. Probing finds it from the results of a few calls.
enum class Guess { form, cache, causal, diagonal, limits };
constexpr auto names(Guess) { return std::array{"form", "cache", "causal", "diagonal", "limits"}; }

struct Contract : TensorContract {
  Contract() { features = kExpectedFeatures; }

  Features not_probed;   ///< What "without" lists, if the features are left to probing.
  Features also_probed;  ///< The members of kOptInFeatures that probing should try.
  /// Probing claims these only if the subject answers correctly, because it need neither take nor refuse
  /// them.
  Features claimed_if_right;
  EnumSet<Guess> guesses;
  Sizes page_sizes{.max = limits::kPageSize};
  std::vector<FeaturePair> apart;      ///< No call uses both features of a pair.
  std::vector<FeaturePair> only_with;  ///< A call that uses the first uses the second.

  Form form = Form::thd;
  EnumSet<LengthRule> lengths;
  int q_len_multiple = 1;  ///< Every q_len is a multiple of this.
  int kv_len_multiple = 1;
  EnumSet<Dtype> mask_dtypes;  ///< The types that a mask may have besides Q's.
  EnumSet<Dtype> fp8_dtypes{Dtype::e4m3, Dtype::e5m2};
  std::optional<Sizes> fp8_head_dims;  ///< If this is unset, head_dims applies.
  EnumSet<CacheLayout> cache_layouts;
  std::vector<ScaledFormat> scaled_formats;
  Sizes list_widths{.max = limits::kListWidth};
  std::vector<ListBlock> list_blocks;
  int absorbed_size = kAbsorbedHeads.qk_size;   ///< The head size of Q and K under mla_absorbed.
  Sizes absorbed_heads{.max = limits::kHeads};  ///< The numbers of query heads under mla_absorbed.
  int min_window = 0;

  int max_q_len = limits::kLength;
  int max_kv_len = limits::kLength;
  int max_batch = limits::kRequests;
  int max_heads = limits::kHeads;
  int max_splits = limits::kSplits;
  bool strided_table = false;
  bool nonpositive_scale = false;
  bool any_unused_memory = false;
  bool any_table_padding = false;
  bool any_invalid_index = false;
  bool zeroed_workspace = false;
  bool zeroed_output = false;

  EnumSet<Variation> bitwise;
  Arithmetic arithmetic;

  const Sizes& head_dims_for(const Call& call) const {
    return call.fp8 && fp8_head_dims ? *fp8_head_dims : head_dims;
  }
  Heads absorbed_shape() const { return {.qk_size = absorbed_size, .v_size = kAbsorbedHeads.v_size}; }
  bool has_alike_requests() const {
    return lengths.has(LengthRule::same_q) || lengths.has(LengthRule::same_kv);
  }
  bool has_length_multiples() const { return q_len_multiple > 1 || kv_len_multiple > 1; }
  bool restricts_lengths() const { return !lengths.empty() || has_length_multiples(); }
  /// Whether the call has an MLA shape that the contract claims. If so, head_dims does not apply to it.
  bool takes_as_mla(const Call& call) const;
  bool operator==(const Contract&) const = default;
};

struct Limit {
  const char* key;
  int Contract::* member;
  int most;
};
inline constexpr std::array kLimits{Limit{"max_q_len", &Contract::max_q_len, limits::kLength},
                                    Limit{"max_kv_len", &Contract::max_kv_len, limits::kLength},
                                    Limit{"max_batch", &Contract::max_batch, limits::kRequests},
                                    Limit{"max_heads", &Contract::max_heads, limits::kHeads},
                                    Limit{"max_splits", &Contract::max_splits, limits::kSplits}};

struct Operation {
  using Case = attention::Case;
  using Contract = attention::Contract;
  static constexpr OperationInfo kInfo{.subject = "an attention kernel",
                                       .case_key = "calls",
                                       .features = kAttentionFeatures,
                                       .expected = kExpectedFeatures,
                                       .fuzz_target = "attention"};
};

// problem/contract.hpp describes these.
void members(Members& m, Contract& contract);
Violation violation(const Contract& contract, const Case& c);
Exclusions exclusions_of(const Contract& stated, const Contract& found);

/// False if the contract declares arithmetic so coarse that an ideal kernel is no fair comparison.
bool accuracy_applies(const Contract& contract);

/// Removes each feature whose prerequisite is missing, and adds `packed` unless there is `paged`.
Features consistent(Features features);

/// Adds the prerequisites of each feature, and the features that the contract's "only_with" demands.
Features with_prerequisites(const Contract& contract, Features features);

/// The features that the call uses and the contract lacks. A claimed MLA shape does not need v_head_size.
/// Without the feature mla, 192/128 counts as an ordinary pair of head sizes.
Features unclaimed(const Contract& contract, const Call& call);

}  // namespace attnfuzz::attention
