// What a subject promises to handle. docs/contract.md describes the JSON form.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "problem/attention/validate.hpp"
#include "problem/case.hpp"
#include "problem/feature.hpp"

namespace attnfuzz {

/// Either a list of sizes, or every multiple of a step up to a limit.
struct Sizes {
  std::vector<int> listed;  ///< Ascending.
  int multiple_of = 1;
  int max = 0;

  bool has(int size) const;
  /// The member closest to `size`, the smaller of two equally close.
  int nearest(int size) const;
  bool operator==(const Sizes&) const = default;
};

/// Ways in which two calls can differ and still compute the same rows.
enum class Variation { repeat, page_order, layout, batch, splits };
constexpr auto names(Variation) { return std::array{"repeat", "page_order", "layout", "batch", "splits"}; }

/// The fields that probing finds when a contract leaves them out.
enum class Probed { dtypes, head_dims, page_sizes, features };
constexpr auto names(Probed) { return std::array{"dtypes", "head_dims", "page_sizes", "features"}; }

/// The features that a subject has unless its contract lists them under "without".
inline constexpr Features kExpectedFeatures{
    Feature::several_requests, Feature::empty_requests, Feature::empty_batch, Feature::rows_without_keys,
    Feature::permuted_pages,   Feature::shared_pages,   Feature::strides,     Feature::fused_kv,
    Feature::far_offsets,      Feature::stream};

/// Features that a subject would ignore rather than refuse if it knew nothing of them. They are probed only
/// if its contract asks for that.
inline constexpr Features kOptInFeatures{
    Feature::graph,   Feature::bool_mask,        Feature::additive_mask, Feature::broadcast_mask,
    Feature::append,  Feature::expired_pages,    Feature::chunk,         Feature::tree,
    Feature::descale, Feature::descale_per_head, Feature::fp8_kv,        Feature::fp8_qkv,
    Feature::mla,     Feature::mla_absorbed,     Feature::cache_layout};

/// Those that a contract can list under "always".
inline constexpr Features kMayBeRequired{Feature::causal, Feature::top_left,     Feature::lse,
                                         Feature::append, Feature::fp8_kv,       Feature::fp8_qkv,
                                         Feature::mla,    Feature::mla_absorbed, Feature::cache_layout};

/// What a subject may demand of the lengths in a call.
enum class LengthRule { same_q, same_kv, q_equals_kv, q_within_kv, some_request };
constexpr auto names(LengthRule) {
  return std::array{"same_q", "same_kv", "q_equals_kv", "q_within_kv", "some_request"};
}

using FeaturePair = std::array<Feature, 2>;

struct Contract {
  EnumSet<Probed> unstated;
  Features not_probed;  ///< Listed under "without" while the features are unstated.
  EnumSet<Dtype> dtypes;
  Sizes head_dims{.max = 256};
  Sizes page_sizes{.max = limits::kPageSize};
  Features features = kExpectedFeatures;
  Features also_probed;                ///< Of kOptInFeatures, while the features are unstated.
  Features always;                     ///< Of kMayBeRequired: those that every call must use.
  std::vector<FeaturePair> apart;      ///< No call uses both.
  std::vector<FeaturePair> only_with;  ///< A call that uses the first uses the second.

  Form form = Form::thd;
  EnumSet<LengthRule> lengths;
  EnumSet<Dtype> mask_dtypes;  ///< Besides Q's own.
  EnumSet<Dtype> fp8_dtypes = kFp8Dtypes;
  std::optional<Sizes> fp8_head_dims;  ///< Unset is head_dims.
  EnumSet<CacheLayout> cache_layouts;
  int min_window = 0;
  /// Above 1 for a subject that compiles at run time: how many cases in a row share a Configuration.
  int cases_per_configuration = 1;

  int max_q_len = limits::kLength;
  int max_kv_len = limits::kLength;
  int max_batch = limits::kRequests;
  int max_heads = limits::kHeads;
  int max_splits = limits::kSplits;
  /// Cases with more work_of() are skipped. It does not change which cases are generated.
  std::int64_t max_work = INT64_MAX;

  int alignment = 16;        ///< Bytes, for the bases and outer strides of Q, K, V and the output.
  int index_alignment = 16;  ///< Bytes, for the bases of all other arrays.
  bool strided_columns = false;
  bool strided_lse = false;
  bool strided_table = false;
  bool nonpositive_scale = false;
  bool any_unused_memory = false;
  bool any_table_padding = false;
  bool zeroed_workspace = false;
  bool zeroed_output = false;

  EnumSet<Variation> bitwise;
  Conventions conventions;
  Arithmetic arithmetic;
  LseLayout lse_layout = LseLayout::ht;  ///< Only for a subject that merges.

  bool compiles() const { return cases_per_configuration > 1; }
  bool has(Feature feature) const { return features.has(feature); }
  const Sizes& head_dims_for(const Call& call) const {
    return call.fp8 && fp8_head_dims ? *fp8_head_dims : head_dims;
  }
  /// Whether the call has a shape of MLA that is claimed, whatever the other head sizes are.
  bool takes_as_mla(const Call& call) const;
  bool operator==(const Contract&) const = default;
};

/// Throws an Error that names the field.
Contract parse_contract(std::string_view bytes);
std::string contract_text(const Contract& contract);

/// The text of a contract that has the keys of `changes`, and those of `base` that `changes` leaves out. What
/// the base is always with, or without, it stays unless `changes` says the opposite.
std::string amended_contract(std::string_view base, std::string_view changes);

/// `features` without those that need one it lacks, and with packed K and V if it has no other form.
Features consistent(Features features);

/// The features that the call uses and the contract lacks. A shape of MLA needs only its own feature, and
/// 192/128 is also a pair of head sizes like any other.
Features unclaimed(const Contract& contract, const Call& call);

/// For a valid case outside the contract, the line of the contract that puts it there.
std::optional<std::string> violation(const Contract& contract, const Case& c);

}  // namespace attnfuzz
