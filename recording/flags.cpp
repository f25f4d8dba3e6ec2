// The table of the options that a file or a flag can set.
#include "recording/flags.hpp"

#include <fmt/format.h>

#include "problem/attention/cache_layout.hpp"
#include "recording/grid.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::recording {
namespace {

std::string layout_help(const char* tensor, const Layouts& dense, const Layouts& packed) {
  return fmt::format("The order of the axes of {}, such as {} (dense) or {} (packed)", tensor,
                     fmt::join(dense, ", "), fmt::join(packed, ", "));
}

const SettingInfo kOtherSettings[] = {
    {"dtype", choices<Dtype>(), "The type of the inputs that the kernel received", "q_dtype"},
    {"out_dtype", choices(kWideDtypes), "The type of the output that the kernel wrote", "output_dtype"},
    {"kv_dtype", choices(kFp8Dtypes), "The FP8 type of K and V", "kv_cache_dtype kv_data_type"},
    {"kv_format", "NAME", "The format of a cache of codes and scales: " + scaled_format_names(),
     "scaled_format"},
    {"scales_in_bf16", "true|false",
     "Whether the kernel rounds each scale, and its product with a code, to bf16, as FlashMLA does on SM90"},
    {"q_descale", "X,X", "The factor on an FP8 Q: one number, or one for each KV head", "q_scale descale_q"},
    {"k_descale", "X,X", "The factor on an FP8 K", "k_scale descale_k"},
    {"v_descale", "X,X", "The factor on an FP8 V", "v_scale descale_v"},
    {"layout", "AXES",
     layout_help("Q", kDenseLayouts, kPackedLayouts) +
         "; b is the batch, s or t the tokens, h the heads and d the columns",
     "q_layout input_layout"},
    {"kv_layout", "AXES",
     fmt::format("The order of the axes of K and V: as for Q, or for a paged cache {}, {}; p is the pages, "
                 "and 2 separates K from V",
                 kPagedLayouts.back(), fmt::join(names(CacheLayout{}), ", "))},
    {"out_layout", "AXES", layout_help("the output", kDenseLayouts, kPackedLayouts)},
    {"lse_layout", "AXES", layout_help("the log-sum-exp", kDenseLseLayouts, kPackedLseLayouts)},
    {"fused_kv", "AXIS|heads|columns",
     "What separates K from V in a tensor that holds both: an axis of size 2, alternating heads, or the "
     "halves of the last axis"},
    {"head_dim", "N", "The head size, if heads and columns share one axis", "head_size"},
    {"head_dim_v", "N", "V's head size, if V lies in one tensor with K [the output's]", "d_v"},
    {"q_lens", "N,N", "The number of query rows in each request"},
    {"kv_lens", "N,N", "The number of keys in each request"},
    {"mask_true", choices<MaskTrue>(),
     "What true or 1 in a mask does to a key; only a floating-point mask can be added"},
    {"masked_rows", choices<MaskedRows>(),
     "Whether fully masked rows are skipped or must be zero; padding also skips rows whose own key is masked "
     "[skip]"},
    {"tree_keys", choices<TreeKeys>(),
     "Whether a tree mask covers all keys, or only those of the draft tokens"},
    {"block_rows", "N", "The number of consecutive rows that share a list of keys [1]"},
    {"block_keys", "N", "The number of consecutive keys that an entry of a list names [1]"},
    {"index_kind", choices<IndexKind>(),
     "Whether an entry of a list counts from the start of a packed or paged K, or of its request [slots]"},
    {"skipped_indices", choices<SkippedIndices>(),
     "The entries out of range that the kernel skips [minus_one for the slots of pages, or else any]"},
    {"rotary_interleaved", "true|false", "Whether the rotation pairs neighbouring columns [true]"},
    {"cache_state", choices<CacheState>(),
     "Whether the cache was saved before or after the call appended to it"},
    {"sinks_in_lse", "true|false",
     "Whether the log-sum-exp includes the sink [true, but false for indices with attn_sink]"},
    {"lse_base", choices<LseBase>(), "The base of the log-sum-exp [e]"},
    {"empty_lse", choices<EmptyLse>(), "The log-sum-exp of a row without keys [either]"},
    {"alibi_shift", choices<AlibiShift>(),
     "The multiple of the ALiBi slope that the kernel adds to the log-sum-exp [none]"},
    {"arithmetic", "STEP,STEP",
     fmt::format("The lower-precision steps that the kernel takes, each of which widens the bound: {}",
                 fmt::join(names(Step{}), ", "))},
    {"keys_per_partial", "N", "With narrow_partials, the fewest keys that one partial result covers"}};

const std::vector<SettingInfo> kSettings = [] {
  std::vector<SettingInfo> all;
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    std::string values = std::is_same_v<T, bool> ? "" : std::is_same_v<T, int> ? "N" : "X";
    if constexpr (NamedEnum<T>) values = choices<T>();
    // An option with one number for each head is read as a tensor, and has no flag.
    if (!option.kIsPerHead) all.push_back({option.name, values, option.help, option.aliases});
  });
  std::ranges::copy(kOtherSettings, std::back_inserter(all));
  return all;
}();

}  // namespace

std::span<const SettingInfo> all_settings() { return kSettings; }

std::string flag_of(std::string_view name) {
  std::string flag = "--" + std::string(name);
  std::ranges::replace(flag, '_', '-');
  return flag;
}

std::string scaled_format_names() {
  std::string text;
  for (const NamedFormat& named : kNamedFormats) text.append(text.empty() ? "" : ", ").append(named.name);
  return text;
}

}  // namespace attnfuzz::recording
