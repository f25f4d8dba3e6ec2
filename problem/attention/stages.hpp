// The stages that can stand between a call's tensors and plain attention: a scaled cache is dequantised, Q
// and the new keys are rotated, and each row's keys are gathered from its list.
#pragma once

#include <string>

#include "problem/attention/shapes.hpp"
#include "problem/feature.hpp"

namespace attnfuzz {

using FeaturePair = std::array<Feature, 2>;

/// No call has both features of a pair. The second is that of a stage, or of a dense cache's rows.
inline constexpr auto kStageConflicts = [] {
  using enum Feature;
  return std::to_array<FeaturePair>({{alibi, key_lists},
                                     {temperature, key_lists},
                                     {bool_mask, key_lists},
                                     {additive_mask, key_lists},
                                     {tree, key_lists},
                                     {append, key_lists},
                                     {expired_pages, key_lists},
                                     {cache_leftpad, key_lists},
                                     {fp8_kv, scaled_kv},
                                     {broadcast_kv, scaled_kv},
                                     {rotary, scaled_kv},
                                     {fp8_kv, rotary},
                                     {bool_mask, cache_leftpad},
                                     {additive_mask, cache_leftpad},
                                     {tree, cache_leftpad},
                                     {paged, cache_leftpad},
                                     {paged, cache_batch_idx}});
}();

inline bool has_stages(const Call& call) {
  return call.lists || call.scaled || call.rotary || call.placement.left_pad > 0 ||
         call.placement.spare_requests > 0;
}

/// The features of the stages that the call uses.
Features stage_features(const Call& call);
/// Adds the words that describe them.
void describe_stages(const Call& call, std::vector<std::string>& words);
/// Runs the checks that must pass before the call's geometry can be computed. Throws an Error.
void validate_stages(const Call& call, const std::string& path);
/// Says why the call cannot have a cache of this format, starting with the field, or returns an empty text.
std::string misfit(const Call& call, const ScaledFormat& format);

/// The rows of K or V in the call's scaled format. A V inside K has K's.
ScaledRows scaled_rows(const Call& call, Tensor tensor);

int lists_of(const KeyLists& lists, const Request& request);
KeyList key_list(const Call& call, const Request& request, int index);
/// The keys that a row attends to: those that the counting entries name, less those that its masks hide.
std::vector<int> listed_keys(const Call& call, const Request& request, int row, const KeyList& list);
/// The most keys that one row of the request can attend to.
std::int64_t most_listed_keys(const Call& call, const Request& request);
/// The most elements of K and V that the oracle gathers for all rows together.
std::int64_t gathered_elements(const Call& call);

/// The row of a dense cache that holds a request's keys.
std::int64_t cache_row_of(const Placement& placement, std::int64_t batch, std::int64_t request);
/// The unused slots before a request's first key.
int left_pad_of(const Placement& placement, std::int64_t request);
/// The rotary position of a request's new key `row`, or of its query `row`.
std::int64_t rotary_position(const Call& call, std::int64_t request, std::int64_t row, bool is_query);

}  // namespace attnfuzz
