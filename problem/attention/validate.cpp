#include "problem/attention/validate.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <set>

#include "problem/attention/case.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/stages.hpp"
#include "problem/attention/validate_memory.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {
namespace {

void check_finite(const std::string& path, const char* field, float value) {
  if (!std::isfinite(value)) refuse(path + field, "must be a finite fp32 number");
}

void check_per_head(const std::string& path, const char* field, const std::vector<float>& values, int heads) {
  if (!values.empty() && std::ssize(values) != heads) {
    refuse(path + field, fmt::format("has {} entries, but there are {} query heads", values.size(), heads));
  }
  for (const float value : values) check_finite(path, field, value);
}

void check_heads(const Heads& heads, const std::string& path) {
  check_range(path, ".q", heads.q, 1, limits::kHeads);
  check_range(path, ".kv", heads.kv, 1, limits::kHeads);
  check_range(path, ".qk_size", heads.qk_size, 1, limits::kHeadSize);
  check_range(path, ".v_size", heads.v_size, 1, limits::kHeadSize);
  if (heads.q % heads.kv != 0) {
    refuse(path + ".q", fmt::format("is {}, which is not a multiple of the {} KV heads", heads.q, heads.kv));
  }
}

void check_options(const Call& call, const std::string& path) {
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    if (!option.is_on(call.options)) return;
    const T& value = call.options.*option.member;
    const std::string field = std::string(".") + option.name;
    if constexpr (std::is_same_v<T, int>) {
      if (value < option.least)
        refuse(path + field, fmt::format("is {}, but must be {} or more, or {} for none", value, option.least,
                                         option.off()));
    } else if constexpr (std::is_same_v<T, float>) {
      check_finite(path, field.c_str(), value);
      if (value < 0) refuse(path + field, "must be positive, or 0 for none");
    } else if constexpr (std::is_same_v<T, std::optional<float>>) {
      check_finite(path, field.c_str(), *value);
    } else if constexpr (Option<T, Slot>::kIsPerHead) {
      check_per_head(path, field.c_str(), value, call.heads.q);
    }
  });
  check_per_head(path, ".alibi_slopes", call.slopes, call.heads.q);
}

void check_types(const Call& call, const std::string& path) {
  if (is_fp8(call.dtype))
    refuse(path + ".dtype",
           R"(is the output's type, and cannot have 8 bits; the inputs' 8-bit type goes under "fp8")");
  if (!call.fp8) return;
  const Fp8& fp8 = *call.fp8;
  if (!is_fp8(fp8.dtype)) refuse(path + ".fp8.dtype", "must be one of " + kFp8Dtypes.text());
  if (!fp8.with_q && !fp8.q_descale.empty()) refuse(path + ".fp8.q_descale", "needs with_q");
  for (std::size_t i = 0; i < kDescales.size(); ++i) {
    const std::vector<float>& descales = fp8.*kDescales[i];
    const std::string field = path + ".fp8." + kDescaleNames[i];
    if (descales.size() > 1 && std::ssize(descales) != call.heads.kv)
      refuse(field, fmt::format("has {} entries, but there are {} KV heads", descales.size(), call.heads.kv));
    for (const float descale : descales) {
      if (!(descale >= 1 / limits::kDescale && descale <= limits::kDescale))
        refuse(field, "must be from 2^-20 to 2^20");
    }
  }
}

void check_cache_form(const Call& call, const std::string& path) {
  const Placement& placement = call.placement;
  const bool own_v = placement.fused_kv || placement.v != Layout{};
  if (placement.cache && (!placement.paging || own_v || placement.k != Layout{}))
    refuse(path + ".placement.cache", "needs paging, and takes the place of the layouts k, v and kv");
  if (!call.v_in_k) return;
  const std::string field = path + ".compute.v_in_k";
  if (call.heads.v_size > call.heads.qk_size || call.heads.qk_size < 2)
    refuse(field, "needs a qk_size of at least 2, and no larger v_size");
  if (own_v || call.append || placement.cache == CacheLayout::vllm_v0)
    refuse(field, "cannot be combined with append, the layouts v and kv, or the cache vllm_v0");
}

void check_request(const Call& call, const Request& request, const std::string& path) {
  check_range(path, ".sequence", request.sequence, 0, INT_MAX);
  check_range(path, ".q_len", request.q_len, 0, limits::kLength);
  check_range(path, ".kv_len", request.kv_len, 0, limits::kLength);
  if (request.prefix) {
    check_range(path, ".prefix.sequence", request.prefix->sequence, 0, INT_MAX);
    check_range(path, ".prefix.len", request.prefix->len, 0, limits::kLength);
  }
  if (std::ssize(request.path) > request.kv_len)
    refuse(path + ".path", "has more entries than there are keys");
  for (const int position : request.path) check_range(path, ".path", position, 0, limits::kLength);
  check_per_head(path, ".alibi_slopes", request.slopes, call.heads.q);
  if (request.slopes.empty() == call.has_request_slopes()) {
    refuse(path + ".alibi_slopes", "either every request has slopes of its own or none has");
  }
  if (!request.slopes.empty() && !call.slopes.empty()) {
    refuse(path + ".alibi_slopes", "the call already has slopes for all requests");
  }
}

void check_values(const Values& values, const std::string& path) {
  for (const auto& [field, gain] : {std::pair{".score_gain", values.score_gain},
                                    {".v_gain", values.v_gain},
                                    {".k_gain", values.k_gain}}) {
    if (!(std::abs(gain) <= limits::kGain))
      refuse(path + field, fmt::format("must be within +/- {}", limits::kGain));
  }
  check_range(path, ".needle", values.needle, 0, limits::kLength);
  check_count(path + ".probes", values.probes.size(), limits::kProbes, "entries");
  for (const int probe : values.probes) check_range(path, ".probes", probe, 0, limits::kLength);
  if (values.v == ValuePattern::probe && values.probes.empty()) {
    refuse(path + ".probes", "the probe pattern needs the position of at least one key");
  }
}

void check_elements(const std::string& path, const char* tensor, std::initializer_list<std::int64_t> sizes) {
  if (saturating_product(sizes) <= limits::kElements) return;
  refuse(path + ".requests", fmt::format("with these lengths and heads, {} is past the limit of {} elements",
                                         tensor, limits::kElements));
}

void check_tree(const Call& call, const std::string& path) {
  const Mask& tree = *call.mask;
  if (tree != tree_mask(tree.seed, tree.parents)) refuse(path, "can have only a seed and parents");
  if (call.options.alignment == Alignment::top_left)
    refuse(path, "cannot be combined with the alignment top_left");
  for (int node = 0; node < std::ssize(tree.parents); ++node) {
    if (tree.parents[node] < -1 || tree.parents[node] >= node)
      refuse(fmt::format("{}.parents[{}]", path, node), "must be an earlier node, or -1 for none");
  }
}

void check_mask(const Call& call, const Extents& extents, const std::string& path) {
  const Mask& mask = *call.mask;
  if (call.has_tree()) check_tree(call, path + ".tree");
  if (call.placement.form == Form::thd && !call.has_tree())
    refuse(path + ".mask", "needs a dense placement.form");
  if (mask.broadcast.has(Axis::kv) || mask.broadcast.has(Axis::page))
    refuse(path + ".mask.broadcast", "a mask's axes are batch, head, token and column");
  if (!(std::abs(mask.bias) <= limits::kBias))
    refuse(path + ".mask.bias", fmt::format("must be within +/- {}", limits::kBias));
  check_elements(path, "the mask", {extents.batch, call.heads.q, extents.max_q_len, extents.max_kv_len});
}

/// The statistics of an accuracy case hold only for plain calls with independent values.
void check_accuracy(const Case& c) {
  if (std::ssize(c.calls) < kAccuracyCalls)
    throw Error(fmt::format("accuracy: needs at least {} calls", kAccuracyCalls));
  constexpr Features kExcluded =
      (kMathFeatures | kStageFeatures | Features{Feature::bool_mask, Feature::additive_mask}) -
      Features{Feature::causal, Feature::top_left, Feature::gqa};
  std::set<std::uint32_t> seeds;
  for (const Call& call : c.calls) {
    const auto need = [&](bool holds, const std::string& what) {
      if (!holds)
        throw Error(
            fmt::format("calls[{}]: with \"accuracy\", a call must have {}", &call - c.calls.data(), what));
    };
    need(call.dtype != Dtype::fp32, "a 16-bit dtype");
    need((features_used(call) & kExcluded).empty(), "none of " + kExcluded.text());
    need(call.values == Values{.seed = call.values.seed} && seeds.insert(call.values.seed).second,
         "default values with a seed of its own");
    for (const Request& request : call.requests) {
      need(request.kv_len >= kFewestAccuracyKeys && request.kv_len <= kAccuracyKeys &&
               request.q_len <= request.kv_len,
           fmt::format("each kv_len from {} to {}, and no q_len above it", kFewestAccuracyKeys,
                       kAccuracyKeys));
    }
  }
}

void check_call(const Call& call, const std::string& path) {
  validate_sizes(call, path);
  validate_pages(call, path);
}

void check_conflicts(const Call& call, const std::string& path) {
  const Features used = has_stages(call) ? features_used(call) : Features{};
  for (const auto& [one, other] : kStageConflicts) {
    if (used.has_all({one, other}))
      refuse(path, fmt::format("cannot combine {} with {}", name_of(other), name_of(one)));
  }
}

}  // namespace

void validate_sizes(const Call& call, const std::string& path) {
  const std::string compute = path + ".compute";
  check_heads(call.heads, compute + ".heads");
  check_types(call, compute);
  check_options(call, compute);
  check_cache_form(call, path);
  check_count(compute + ".requests", call.requests.size(), limits::kRequests, "requests");
  for (std::size_t r = 0; r < call.requests.size(); ++r) {
    check_request(call, call.requests[r], fmt::format("{}.requests[{}]", compute, r));
  }
  check_values(call.values, path + ".values");
  check_range(path, ".placement.splits", call.placement.splits, 0, limits::kSplits);
  check_range(path, ".placement.spare_keys", call.placement.spare_keys, 0, limits::kLength);
  check_range(path, ".placement.spare_tokens", call.placement.spare_tokens, 0, limits::kLength);
  check_range(path, ".placement.unused_rows", call.placement.unused_rows, 0, limits::kLength);
  if (const auto& paging = call.placement.paging) {
    check_range(path, ".placement.paging.page_size", paging->page_size, 1, limits::kPageSize);
    check_range(path, ".placement.paging.spare_columns", paging->spare_columns, 0, limits::kLength);
    check_range(path, ".placement.paging.table_pad", paging->table_pad, 0, limits::kLength);
  }
  const Extents extents = extents_of(call);
  const int columns = std::max(call.heads.qk_size, call.heads.v_size);
  check_elements(compute, "Q or the output", {packed_rows(call.placement, extents), call.heads.q, columns});
  check_elements(compute, "K or V", {extents.kv_rows, call.heads.kv, columns});
  if (call.placement.form != Form::thd)
    check_elements(compute, "a padded Q", {extents.batch, extents.max_q_len, call.heads.q, columns});
  if (call.mask) check_mask(call, extents, compute);
  validate_stages(call, path);
  if (saturating_product({extents.batch, extents.table_width}) > limits::kTableEntries) {
    refuse(path + ".placement.paging",
           fmt::format("the table is past the limit of {} entries", limits::kTableEntries));
  }
}

bool shares_graph(const Call& first, const Call& next) {
  return first.dtype == next.dtype && first.heads == next.heads && first.options == next.options &&
         first.slopes.size() == next.slopes.size() &&
         first.has_request_slopes() == next.has_request_slopes() && first.broadcast_kv == next.broadcast_kv &&
         first.requests.size() == next.requests.size() && first.placement == next.placement &&
         first.mask == next.mask && first.append == next.append && first.fp8 == next.fp8 &&
         first.v_in_k == next.v_in_k && first.scaled == next.scaled && first.rotary == next.rotary &&
         first.lists == next.lists;
}

void validate_alone(const Call& call, const std::string& path) {
  check_call(call, path);
  validate_buffers(call, extents_of(call), path + ".placement");
  check_conflicts(call, path);
}

void validate(const Case& c) {
  if (c.calls.empty() || std::ssize(c.calls) > limits::kCalls) {
    refuse("calls",
           fmt::format("has {} entries, but must have from 1 to {}", c.calls.size(), limits::kCalls));
  }
  const auto path_of = [&](const Call& call) { return fmt::format("calls[{}]", &call - c.calls.data()); };
  for (const Call& call : c.calls) check_call(call, path_of(call));
  for (const CallGroup group : call_groups(c)) {
    for (const Call& replay : group.subspan(1)) {
      if (shares_graph(group.front(), replay)) continue;
      refuse(path_of(replay) + ".placement.launch",
             "replays the graph of the call before it, so only lengths, pages, slopes and values may differ");
    }
    validate_buffers(group.front(), extents_of(group), path_of(group.front()) + ".placement");
    for (const Call& call : group) check_conflicts(call, path_of(call));
  }
  if (c.accuracy) check_accuracy(c);
}

bool is_valid(const Case& c) {
  return succeeds([&] { validate(c); });
}

}  // namespace attnfuzz::attention
