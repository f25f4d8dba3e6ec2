#include <algorithm>
#include <bit>

#include "problem/contract.hpp"
#include "problem/file_parts.hpp"
#include "problem/merge/case_file.hpp"
#include "support/field.hpp"
#include "support/json_writer.hpp"

namespace attnfuzz {
namespace {

template <class T>
struct Member {
  const char* key;
  T Contract::* pointer;
};

constexpr Member<int> kLimits[] = {{"max_q_len", &Contract::max_q_len},
                                   {"max_kv_len", &Contract::max_kv_len},
                                   {"max_batch", &Contract::max_batch},
                                   {"max_heads", &Contract::max_heads},
                                   {"max_splits", &Contract::max_splits}};

constexpr Member<int> kAlignments[] = {{"alignment", &Contract::alignment},
                                       {"index_alignment", &Contract::index_alignment}};

constexpr Member<bool> kSwitches[] = {
    {"strided_columns", &Contract::strided_columns},     {"strided_lse", &Contract::strided_lse},
    {"strided_table", &Contract::strided_table},         {"nonpositive_scale", &Contract::nonpositive_scale},
    {"any_unused_memory", &Contract::any_unused_memory}, {"any_table_padding", &Contract::any_table_padding},
    {"zeroed_workspace", &Contract::zeroed_workspace},   {"zeroed_output", &Contract::zeroed_output}};

/// A planner has every feature that it does not list under "without".
Contract read_planner(const Field& root) {
  root.expect_keys({"features", "without"});
  Features without;
  root.read("without", without);
  if (!kPlannerFeatures.has_all(root.at("features").as<Features>() | without) ||
      without.has(Feature::planner)) {
    root.refuse("a planner can only have or lack " + (kPlannerFeatures - Features{Feature::planner}).text());
  }
  return {.features = kPlannerFeatures - without};
}

void read_dtypes(const Field& root, const char* key, EnumSet<Dtype> allowed, EnumSet<Dtype>& dtypes) {
  root.read(key, dtypes);
  if (!allowed.has_all(dtypes)) root.at(key).refuse("can only have " + allowed.text());
}

/// A claim of one feature is also one of those that it refines.
Features with_implied(Features claimed) {
  using enum Feature;
  for (const auto& [feature, implied] : {std::pair{right_window, window},
                                         {descale_per_head, descale},
                                         {descale, fp8_kv},
                                         {fp8_qkv, fp8_kv},
                                         {cache_layout, paged}}) {
    if (claimed.has(feature)) claimed.set(implied);
  }
  return claimed;
}

void read_storage(const Field& root, Contract& contract) {
  read_dtypes(root, "fp8_dtypes", kFp8Dtypes, contract.fp8_dtypes);
  if (contract.fp8_dtypes.empty()) root.at("fp8_dtypes").refuse("must list at least one type");
  if (const auto sizes = root.find("fp8_head_dims"))
    read_sizes(*sizes, limits::kHeadSize, contract.fp8_head_dims.emplace(Sizes{.max = 256}));
  if (contract.always.has(Feature::fp8_qkv)) contract.always.set(Feature::fp8_kv);
  for (const auto& [required, other] : {FeaturePair{Feature::mla, Feature::mla_absorbed},
                                        {Feature::mla_absorbed, Feature::mla},
                                        {Feature::append, Feature::mla_absorbed},
                                        {Feature::mla_absorbed, Feature::append},
                                        {Feature::top_left, Feature::tree}}) {
    if (contract.always.has(required) && contract.has(other))
      root.at("always").refuse(std::string("has ")
                                   .append(name_of(required))
                                   .append(", which no call can combine with ")
                                   .append(name_of(other)));
  }
  if (contract.always.has(Feature::mla_absorbed) && contract.cache_layouts == EnumSet{CacheLayout::vllm_v0})
    root.at("cache_layouts").refuse("has only vllm_v0, which cannot hold V inside K");
  if (!contract.has(Feature::cache_layout)) {
    contract.cache_layouts = {};
  } else if (contract.cache_layouts.empty()) {
    root.refuse(R"(cache_layout needs a list of "cache_layouts")");
  }
  if (contract.always.has(Feature::cache_layout)) contract.features.set(Feature::packed, false);
}

void read_support(const Field& root, Contract& contract) {
  for (const Probed part : every<Probed>()) contract.unstated.set(part, !root.find(name_of(part)));
  read_dtypes(root, "dtypes", kWideDtypes, contract.dtypes);
  if (root.find("dtypes") && contract.dtypes.empty()) root.at("dtypes").refuse("must list at least one type");
  if (const auto sizes = root.find("head_dims")) read_sizes(*sizes, limits::kHeadSize, contract.head_dims);
  if (const auto sizes = root.find("page_sizes")) read_sizes(*sizes, limits::kPageSize, contract.page_sizes);

  Features claimed;
  Features without;
  root.read("features", claimed);
  root.read("without", without);
  root.read("always", contract.always);
  if (const Features stray = (claimed | without) & kPlannerFeatures; !stray.empty()) {
    root.refuse(stray.text() + " can be said only of a subject with the feature planner");
  }
  if (const Features stray = (claimed | without) & kOnlyInMerges; !stray.empty())
    root.refuse(stray.text() + " can be said only of a subject with the feature merge");
  if (!kMayBeRequired.has_all(contract.always))
    root.at("always").refuse("can only have " + kMayBeRequired.text());
  root.read("cache_layouts", contract.cache_layouts);
  if (!contract.cache_layouts.empty() && !without.has(Feature::cache_layout))
    claimed.set(Feature::cache_layout);
  claimed = with_implied(claimed | contract.always);
  if (!(claimed & without).empty())
    root.at("without").refuse("contradicts \"features\" on " + (claimed & without).text());
  if (claimed.has(Feature::alibi_per_request)) claimed.set(Feature::alibi);
  contract.features = (kExpectedFeatures | claimed) - without;
  if (contract.max_batch == 1) contract.features.set(Feature::several_requests, false);
  if (contract.unstated.has(Probed::features)) {
    contract.not_probed = without - kExpectedFeatures;
    root.read("probe", contract.also_probed);
    if (contract.also_probed.has(Feature::cache_layout))
      root.at("probe").refuse(R"(cannot find cache_layout: list them under "cache_layouts")");
    contract.also_probed = contract.also_probed | (with_implied(contract.also_probed) & kOptInFeatures);
    return;
  }
  contract.features = consistent(contract.features);
  if (without.has(Feature::packed) && !contract.has(Feature::paged))
    root.at("without").refuse(R"(has packed, so "features" must have paged)");
  if (contract.has(Feature::paged)) return;
  if (root.find("page_sizes"))
    root.at("page_sizes").refuse(R"(has no meaning unless "features" has "paged")");
  contract.unstated.set(Probed::page_sizes, false);
}

std::vector<FeaturePair> read_pairs(const Field& root, const char* key) {
  std::vector<FeaturePair> pairs;
  const auto list = root.find(key);
  for (std::size_t i = 0; list && i < list->size(); ++i) {
    const auto pair = list->at(i).as<std::vector<Feature>>();
    if (pair.size() != 2 || pair[0] == pair[1]) list->at(i).refuse("must be two different features");
    pairs.push_back({pair[0], pair[1]});
  }
  return pairs;
}

void put_pairs(Json& json, const char* key, const std::vector<FeaturePair>& pairs) {
  for (const auto& [one, other] : pairs) json[key].push_back(json_of(std::vector{one, other}));
}

/// A dense tensor tells a subject only one length.
EnumSet<LengthRule> usual_lengths(Form form) {
  return form == Form::thd ? EnumSet<LengthRule>{} : EnumSet{LengthRule::same_q, LengthRule::same_kv};
}

void read_shapes(const Field& root, Contract& contract) {
  root.read("form", contract.form);
  contract.lengths = usual_lengths(contract.form);
  root.read("lengths", contract.lengths);
  contract.apart = read_pairs(root, "apart");
  contract.only_with = read_pairs(root, "only_with");
  read_dtypes(root, "mask_dtypes", kWideDtypes, contract.mask_dtypes);
  const Features masks =
      (contract.features | contract.also_probed) & Features{Feature::bool_mask, Feature::additive_mask};
  if (contract.form == Form::thd && !masks.empty()) root.refuse(masks.text() + R"( needs a dense "form")");
  if (const auto window = root.find("min_window"))
    contract.min_window = static_cast<int>(window->integer(0, limits::kLength));
  if (const auto cases = root.find("cases_per_configuration"))
    contract.cases_per_configuration = static_cast<int>(cases->integer(1, 1 << 20));
}

}  // namespace

void read_sizes(const Field& field, int limit, Sizes& sizes) {
  if (field.is_object()) {
    field.expect_keys({"multiple_of", "max"});
    if (const auto max = field.find("max")) sizes.max = static_cast<int>(max->integer(1, limit));
    if (const auto step = field.find("multiple_of"))
      sizes.multiple_of = static_cast<int>(step->integer(1, sizes.max));
    return;
  }
  if (field.size() == 0) field.refuse("must list at least one size");
  for (std::size_t i = 0; i < field.size(); ++i)
    sizes.listed.push_back(static_cast<int>(field.at(i).integer(1, limit)));
  std::sort(sizes.listed.begin(), sizes.listed.end());
}

Json sizes_json(const Sizes& sizes) {
  return sizes.listed.empty() ? Json{{"multiple_of", sizes.multiple_of}, {"max", sizes.max}}
                              : json_of(sizes.listed);
}

Contract parse_contract(std::string_view bytes) {
  const auto document = parse_json(bytes);
  const Field root(*document, "");
  if (const auto features = root.find("features"); features && features->as<Features>().has(Feature::planner))
    return read_planner(root);
  if (const auto features = root.find("features"); features && features->as<Features>().has(Feature::merge))
    return read_merge_contract(root);
  // clang-format off
  root.expect_keys({"dtypes", "head_dims", "page_sizes", "features", "without", "always", "max_q_len",
                    "max_kv_len", "max_batch", "max_heads", "max_splits", "max_work", "alignment",
                    "index_alignment", "strided_columns", "strided_lse", "strided_table", "nonpositive_scale",
                    "any_unused_memory", "any_table_padding", "zeroed_workspace", "zeroed_output", "bitwise",
                    "lse_base", "empty_lse", "alibi_shift", "arithmetic", "keys_per_partial", "probe", "apart",
                    "only_with", "form", "lengths", "mask_dtypes", "min_window", "cases_per_configuration",
                    "fp8_dtypes", "fp8_head_dims", "cache_layouts"});
  // clang-format on
  Contract contract;
  for (const auto& [key, pointer] : kLimits) {
    if (const auto limit = root.find(key)) {
      contract.*pointer =
          static_cast<int>(std::min<std::int64_t>(limit->integer(1, INT64_MAX), contract.*pointer));
    }
  }
  read_support(root, contract);
  read_shapes(root, contract);
  read_storage(root, contract);
  if (const auto work = root.find("max_work")) contract.max_work = work->integer(1, INT64_MAX);
  for (const auto& [key, pointer] : kAlignments) {
    const auto bytes_field = root.find(key);
    if (!bytes_field) continue;
    contract.*pointer = static_cast<int>(bytes_field->integer(1, 256));
    if (!std::has_single_bit(static_cast<unsigned>(contract.*pointer)))
      bytes_field->refuse("must be a power of two");
  }
  for (const auto& [key, pointer] : kSwitches) root.read(key, contract.*pointer);
  root.read("bitwise", contract.bitwise);
  if (!contract.bitwise.empty()) contract.bitwise.set(Variation::repeat);
  root.read("lse_base", contract.conventions.lse_base);
  root.read("empty_lse", contract.conventions.empty_lse);
  root.read("alibi_shift", contract.conventions.alibi_shift);
  root.read("arithmetic", contract.arithmetic.steps);
  if (const auto keys = root.find("keys_per_partial")) {
    contract.arithmetic.keys_per_partial = static_cast<int>(keys->integer(1, limits::kLength));
  }
  return contract;
}

std::string contract_text(const Contract& contract) {
  if (contract.has(Feature::merge)) return pretty(merge_contract_json(contract));
  const Contract usual;
  const auto stated = [&](Probed part) { return !contract.unstated.has(part); };
  Json json = Json::object();
  if (contract.has(Feature::planner)) {
    json["features"] = json_of(Features{Feature::planner});
    put(json, "without", kPlannerFeatures - contract.features);
    return pretty(json);
  }
  if (stated(Probed::dtypes)) json["dtypes"] = json_of(contract.dtypes);
  if (stated(Probed::head_dims)) json["head_dims"] = sizes_json(contract.head_dims);
  if (stated(Probed::page_sizes) && (contract.has(Feature::paged) || !stated(Probed::features))) {
    json["page_sizes"] = sizes_json(contract.page_sizes);
  }
  if (stated(Probed::features)) json["features"] = json_of(contract.features - kExpectedFeatures);
  // While the features are open, so is which of the expected ones have a meaning.
  const Features expected = stated(Probed::features)
                                ? consistent(contract.features | kExpectedFeatures) & kExpectedFeatures
                                : kExpectedFeatures;
  put(json, "without", (expected - contract.features) | contract.not_probed);
  put(json, "always", contract.always);
  put(json, "probe", contract.also_probed);
  put_pairs(json, "apart", contract.apart);
  put_pairs(json, "only_with", contract.only_with);
  put(json, "form", contract.form);
  put(json, "lengths", contract.lengths, usual_lengths(contract.form));
  put(json, "mask_dtypes", contract.mask_dtypes);
  put(json, "fp8_dtypes", contract.fp8_dtypes, kFp8Dtypes);
  if (contract.fp8_head_dims) json["fp8_head_dims"] = sizes_json(*contract.fp8_head_dims);
  put(json, "cache_layouts", contract.cache_layouts);
  put(json, "min_window", contract.min_window);
  put(json, "cases_per_configuration", contract.cases_per_configuration, 1);
  for (const auto& [key, pointer] : kLimits) put(json, key, contract.*pointer, usual.*pointer);
  put(json, "max_work", contract.max_work, usual.max_work);
  for (const auto& [key, pointer] : kAlignments) put(json, key, contract.*pointer, usual.*pointer);
  for (const auto& [key, pointer] : kSwitches) put(json, key, contract.*pointer);
  put(json, "bitwise", contract.bitwise);
  put(json, "lse_base", contract.conventions.lse_base);
  put(json, "empty_lse", contract.conventions.empty_lse);
  // Where the text amends what a signature implies, leaving the key out would bring that shift back.
  if (contract.conventions.alibi_shift != AlibiShift::none ||
      contract.features.has_all({Feature::alibi, Feature::lse}))
    json["alibi_shift"] = json_of(contract.conventions.alibi_shift);
  put(json, "arithmetic", contract.arithmetic.steps);
  put(json, "keys_per_partial", contract.arithmetic.keys_per_partial, usual.arithmetic.keys_per_partial);
  return pretty(json);
}

std::string amended_contract(std::string_view base, std::string_view changes) {
  const auto old_document = parse_json(base);
  const auto new_document = parse_json(changes);
  const Field new_root(*new_document, "");
  if (!new_root.is_object()) new_root.refuse("must be an object");
  const auto listed = [](const nlohmann::json& document, const char* key) {
    Features features;
    Field(document, "").read(key, features);
    return features;
  };
  nlohmann::json joined = *old_document;
  for (const auto& [key, value] : new_document->items()) {
    if (!value.is_null()) joined[key] = value;
  }
  const Features dropped = listed(*new_document, "without");
  const Features claimed = listed(*new_document, "features") | listed(*new_document, "always");
  const Features without = dropped | (listed(*old_document, "without") - claimed);
  if (joined.contains("features") && !new_root.find("features"))
    joined["features"] = json_of(listed(joined, "features") - dropped);
  if (joined.contains("features") && !listed(joined, "features").has(Feature::paged)) {
    if (without.has(Feature::packed) && !dropped.has(Feature::paged)) {
      joined["features"].push_back("paged");
    } else if (!new_root.find("page_sizes")) {
      joined.erase("page_sizes");
    }
  }
  joined["without"] = json_of(without);
  const Features always = listed(*new_document, "always") | (listed(*old_document, "always") - dropped);
  if (!always.empty() || joined.contains("always")) joined["always"] = json_of(always);
  return joined.dump();
}

}  // namespace attnfuzz
