// The JSON form of an attention kernel's contract, which docs/reference/contract.md describes.
#include <fmt/core.h>

#include "problem/attention/contract.hpp"
#include "support/members.hpp"

#include <numeric>

namespace attnfuzz::attention {
namespace {

constexpr int kLargestMultiple = 1024;

/// Each of these features needs a list under its key, which probing cannot find.
constexpr std::array kListedFeatures{std::pair{Feature::cache_layout, "cache_layouts"},
                                     std::pair{Feature::scaled_kv, "scaled_formats"},
                                     std::pair{Feature::block_lists, "list_blocks"}};

/// Adds the broader features that the claimed ones imply.
Features with_implied(Features claimed) {
  using enum Feature;
  for (const auto& [feature, implied] : {std::pair{right_window, window},
                                         {descale_per_request, descale},
                                         {topk_length_per_row, topk_length},
                                         {topk_length, key_lists},
                                         {list_gaps, key_lists},
                                         {list_repeats, key_lists},
                                         {block_lists, key_lists},
                                         {max_logits, key_lists},
                                         {rotary_interleaved, rotary},
                                         {partial_rotary, rotary},
                                         {rotary, append},
                                         {descale_per_head, descale},
                                         {descale, fp8_kv},
                                         {fp8_qkv, fp8_kv},
                                         {cache_layout, paged}}) {
    if (claimed.has(feature)) claimed.set(implied);
  }
  return claimed;
}

/// Works out the contract's features from the lists in its file.
void settle_features(const Field& root, Features claimed, Features without, Contract& contract) {
  for (const Probed part : {Probed::dtypes, Probed::head_dims, Probed::page_sizes, Probed::features})
    contract.unstated.set(part, !root.find(name_of(part)));
  if (!kMayBeRequired.has_all(contract.always))
    root.at("always").refuse("can only have " + kMayBeRequired.text());
  if (!contract.cache_layouts.empty() && !without.has(Feature::cache_layout))
    claimed.set(Feature::cache_layout);
  if (!contract.scaled_formats.empty() && !without.has(Feature::scaled_kv)) claimed.set(Feature::scaled_kv);
  if (!contract.list_blocks.empty() && !without.has(Feature::block_lists)) claimed.set(Feature::block_lists);
  if (!contract.absorbed_heads.has(1)) claimed.set(Feature::gqa);
  contract.always = contract.always | (with_implied(contract.always) & kStageFeatures);
  claimed = with_implied(claimed | contract.always);
  if (!(claimed & without).empty())
    root.at("without").refuse("contradicts \"features\" on " + (claimed & without).text());
  if (claimed.has(Feature::alibi_per_request)) claimed.set(Feature::alibi);
  contract.features = (kExpectedFeatures | claimed) - without;
  if (contract.max_batch == 1) contract.features.set(Feature::several_requests, false);
  if (contract.unstated.has(Probed::features)) {
    contract.not_probed = without - kExpectedFeatures;
    for (const auto& [feature, key] : kListedFeatures) {
      if (contract.also_probed.has(feature))
        root.at("probe").refuse(
            fmt::format(R"(cannot find {}: list them under "{}")", name_of(feature), key));
    }
    contract.also_probed = contract.also_probed | (with_implied(contract.also_probed) & kOptInFeatures);
    return;
  }
  contract.also_probed = contract.claimed_if_right = {};
  contract.features = consistent(contract.features);
  if (without.has(Feature::packed) && !contract.has(Feature::paged))
    root.at("without").refuse(R"(has packed, so "features" must have paged)");
  if (contract.has(Feature::paged)) return;
  if (root.find("page_sizes"))
    root.at("page_sizes").refuse(R"(has no meaning unless "features" has "paged")");
  contract.unstated.set(Probed::page_sizes, false);
}

/// Drops the guesses that the rest of the contract settles.
void settle_guesses(const Field& root, Contract& contract) {
  EnumSet<Guess>& guesses = contract.guesses;
  const Features settled = contract.always | contract.not_probed;
  if (!contract.unstated.has(Probed::features)) guesses = guesses & EnumSet{Guess::form, Guess::cache};
  if (settled.has(Feature::causal)) guesses.set(Guess::causal, false);
  if (settled.has(Feature::top_left)) guesses.set(Guess::diagonal, false);
  if (!contract.cache_layouts.empty()) guesses.set(Guess::cache, false);
  if (!contract.unstated.empty()) return;
  // A complete contract leaves out the form only if that is the default.
  if (guesses.has(Guess::form) && contract.form != Form::thd)
    root.refuse(R"(must state the "form", because the subject's parameter names do not tell it)");
  guesses = {};
}

void check_storage(const Field& root, Contract& contract) {
  for (const auto& [key, dtypes, allowed] : {std::tuple{"dtypes", contract.dtypes, kWideDtypes},
                                             {"mask_dtypes", contract.mask_dtypes, kWideDtypes},
                                             {"fp8_dtypes", contract.fp8_dtypes, kFp8Dtypes}}) {
    if (!allowed.has_all(dtypes)) root.at(key).refuse("can only have " + allowed.text());
    if (dtypes.empty() && root.find(key) && key != std::string_view("mask_dtypes"))
      root.at(key).refuse("must list at least one type");
  }
  const Features masks =
      (contract.features | contract.also_probed) & Features{Feature::bool_mask, Feature::additive_mask};
  if (contract.form == Form::thd && !masks.empty()) root.refuse(masks.text() + R"( needs a dense "form")");
  if (contract.always.has(Feature::fp8_qkv)) contract.always.set(Feature::fp8_kv);
  for (const auto& [required, other] : {FeaturePair{Feature::mla, Feature::mla_absorbed},
                                        {Feature::mla_absorbed, Feature::mla},
                                        {Feature::append, Feature::mla_absorbed},
                                        {Feature::mla_absorbed, Feature::append},
                                        {Feature::top_left, Feature::tree}}) {
    if (contract.always.has(required) && contract.has(other))
      root.at("always").refuse(
          fmt::format("has {}, which no call can combine with {}", name_of(required), name_of(other)));
  }
  if (contract.always.has(Feature::mla_absorbed) && contract.cache_layouts == EnumSet{CacheLayout::vllm_v0})
    root.at("cache_layouts").refuse("has only vllm_v0, which cannot hold V inside K");
  for (const auto& [feature, key] : kListedFeatures) {
    if (const auto list = root.find(key); contract.has(feature) && (!list || list->size() == 0))
      root.refuse(fmt::format(R"({} needs a list of "{}")", name_of(feature), key));
  }
  if (!contract.has(Feature::cache_layout)) contract.cache_layouts = {};
  if (!contract.has(Feature::scaled_kv)) contract.scaled_formats.clear();
  if (!contract.has(Feature::block_lists)) contract.list_blocks.clear();
  if (contract.always.has(Feature::cache_layout)) contract.features.set(Feature::packed, false);
}

void check_stages(const Field& root, const Contract& contract) {
  for (const FeaturePair& pair : kStageConflicts) {
    if (contract.always.has_all({pair[0], pair[1]}))
      root.at("always").refuse(
          fmt::format("has {} and {}, which no call can combine", name_of(pair[0]), name_of(pair[1])));
  }
  const Features dense_only = contract.features & Features{Feature::cache_batch_idx, Feature::cache_leftpad};
  if (contract.form == Form::thd && !dense_only.empty())
    root.refuse(dense_only.text() + R"( needs a dense "form")");
  if (contract.absorbed_size != kAbsorbedHeads.qk_size && contract.absorbed_size != kAbsorbedHeads.v_size)
    root.at("absorbed_size").refuse("must be 576 or 512");
  if (contract.unstated.has(Probed::head_dims)) return;
  for (std::size_t i = 0; i < contract.scaled_formats.size(); ++i) {
    const auto fits = [&](int size) { return ScaledRows::misfit(contract.scaled_formats[i], size).empty(); };
    bool has_size = contract.has(Feature::mla_absorbed) && fits(contract.absorbed_size);
    for (int size = 1; size <= limits::kHeadSize; ++size)
      has_size = has_size || (contract.head_dims.has(size) && fits(size));
    if (!has_size)
      root.at("scaled_formats").at(i).refuse(R"(has a block that divides none of the "head_dims")");
  }
}

void blocks_member(Members& m, std::vector<ListBlock>& blocks) {
  const auto read = [&](const Field& list) {
    for (std::size_t i = 0; i < list.size(); ++i) {
      const Field pair = list.at(i);
      if (pair.size() != 2) pair.refuse("must be a number of rows and a number of keys");
      const auto side = [&](std::size_t n) {
        return static_cast<int>(pair.at(n).integer(1, limits::kListBlock));
      };
      if (blocks.emplace_back(ListBlock{side(0), side(1)}) == ListBlock{})
        pair.refuse("is no block, but the feature key_lists");
    }
  };
  m.custom("list_blocks", read, [&] {
    Json list;
    for (const auto& [rows, keys] : blocks) list.push_back(json_of(std::vector{rows, keys}));
    return list;
  });
}

void check_lengths(const Field& root, const Contract& contract) {
  const Features packed_only = contract.features & Features{Feature::spare_tokens, Feature::seqused_q};
  if (contract.form != Form::thd && !packed_only.empty())
    root.refuse(packed_only.text() + R"( needs the "form" thd)");
  // The shortest request that fits every rule has this many rows, or at least this many keys.
  const bool is_square = contract.lengths.has(LengthRule::q_equals_kv);
  const int both = std::lcm(contract.q_len_multiple, contract.kv_len_multiple);
  if ((is_square ? both : contract.q_len_multiple) > contract.max_q_len)
    root.at("max_q_len").refuse("is below the shortest q_len that the multiples allow");
  if (both > contract.max_kv_len)
    root.at("max_kv_len")
        .refuse(fmt::format(
            "must be at least {}, the least common multiple of q_len_multiple and kv_len_multiple", both));
}

void pairs_member(Members& m, const char* key, std::vector<FeaturePair>& pairs) {
  const auto read = [&](const Field& list) {
    for (std::size_t i = 0; i < list.size(); ++i) {
      const auto pair = list.at(i).as<std::vector<Feature>>();
      if (pair.size() != 2 || pair[0] == pair[1]) list.at(i).refuse("must be two different features");
      pairs.push_back({pair[0], pair[1]});
    }
  };
  m.custom(key, read, [&] {
    Json list;
    for (const auto& [one, other] : pairs) list.push_back(json_of(std::vector{one, other}));
    return list;
  });
}

}  // namespace

void members(Members& m, Contract& contract) {
  const Field* root = m.source();
  const auto is_stated = [&](Probed part) { return !contract.unstated.has(part); };
  m.stated("dtypes", contract.dtypes, is_stated(Probed::dtypes));
  sizes_member(m, "head_dims", contract.head_dims, limits::kHeadSize, is_stated(Probed::head_dims));
  sizes_member(
      m, "page_sizes", contract.page_sizes, limits::kPageSize,
      is_stated(Probed::page_sizes) && (contract.has(Feature::paged) || !is_stated(Probed::features)));
  // Until the features are stated, it is not known which of the expected ones have a meaning.
  const Features expected = is_stated(Probed::features)
                                ? consistent(contract.features | kExpectedFeatures) & kExpectedFeatures
                                : kExpectedFeatures;
  Features claimed = contract.features - kExpectedFeatures;
  Features without = (expected - contract.features) | contract.not_probed;
  m.stated("features", claimed, is_stated(Probed::features));
  m("without", without);
  m("always", contract.always);
  m("probe", contract.also_probed);
  m("if_right", contract.claimed_if_right);
  m("guess", contract.guesses);
  pairs_member(m, "apart", contract.apart);
  pairs_member(m, "only_with", contract.only_with);
  m("form", contract.form);
  // A dense tensor gives a subject only one length, so by default all requests must have that length.
  m("lengths", contract.lengths,
    contract.form == Form::thd ? EnumSet<LengthRule>{} : EnumSet{LengthRule::same_q, LengthRule::same_kv});
  m("mask_dtypes", contract.mask_dtypes);
  m("fp8_dtypes", contract.fp8_dtypes, Contract{}.fp8_dtypes);
  Sizes fp8_sizes = contract.fp8_head_dims.value_or(Sizes{.max = 256});
  sizes_member(m, "fp8_head_dims", fp8_sizes, limits::kHeadSize, contract.fp8_head_dims.has_value());
  m("cache_layouts", contract.cache_layouts);
  formats_member(m, "scaled_formats", contract.scaled_formats);
  sizes_member(m, "list_widths", contract.list_widths, limits::kListWidth,
               contract.list_widths != Contract{}.list_widths);
  blocks_member(m, contract.list_blocks);
  m("absorbed_size", contract.absorbed_size, kAbsorbedHeads.qk_size);
  sizes_member(m, "absorbed_heads", contract.absorbed_heads, limits::kHeads,
               contract.absorbed_heads != Contract{}.absorbed_heads);
  m.number("min_window", contract.min_window, 0, 0, limits::kLength);
  m.number("cases_per_configuration", contract.cases_per_configuration, 1, 1, 1 << 20);
  for (const auto& [key, limit, most] : kLimits) m.number(key, contract.*limit, most, 1, most);
  m.number("q_len_multiple", contract.q_len_multiple, 1, 1, kLargestMultiple);
  m.number("kv_len_multiple", contract.kv_len_multiple, 1, 1, kLargestMultiple);
  shared_members(m, contract);
  m("strided_table", contract.strided_table);
  m("nonpositive_scale", contract.nonpositive_scale);
  m("any_unused_memory", contract.any_unused_memory);
  m("any_table_padding", contract.any_table_padding);
  m("any_invalid_index", contract.any_invalid_index);
  m("sinks_in_lse", contract.conventions.sinks_in_lse, true);
  m("zeroed_workspace", contract.zeroed_workspace);
  m("zeroed_output", contract.zeroed_output);
  m("bitwise", contract.bitwise);
  // This text may amend the contract that a Python signature implies. So "none" must be written too, or that
  // contract's shift would apply again.
  m.stated("alibi_shift", contract.conventions.alibi_shift,
           contract.conventions.alibi_shift != AlibiShift::none ||
               contract.features.has_all({Feature::alibi, Feature::lse}));
  m("arithmetic", contract.arithmetic.steps);
  m.number("keys_per_partial", contract.arithmetic.keys_per_partial, Arithmetic{}.keys_per_partial, 1,
           limits::kLength);
  if (root == nullptr) return;

  if (root->find("fp8_head_dims")) contract.fp8_head_dims = fp8_sizes;
  if (!contract.bitwise.empty()) contract.bitwise.set(Variation::repeat);
  settle_features(*root, claimed, without, contract);
  settle_guesses(*root, contract);
  check_storage(*root, contract);
  check_stages(*root, contract);
  check_lengths(*root, contract);
}

}  // namespace attnfuzz::attention
