#include "problem/merge/case_file.hpp"

#include <bit>

#include "problem/file_parts.hpp"
#include "problem/merge/contract.hpp"

namespace attnfuzz {
namespace {

Contract usual_merge_contract() {
  Contract contract;
  contract.dtypes = {Dtype::fp16, Dtype::bf16};
  contract.head_dims.multiple_of = 8;
  contract.max_q_len = contract.max_heads = limits::kMergeRows;
  return contract;
}

void read_merge_values(const Field& field, MergeValues& values) {
  field.expect_keys({"seed", "lse_level", "lse_spread", "lse_gap", "pattern", "gain", "empty", "empty_lse",
                     "empty_output"});
  field.read("seed", values.seed);
  field.read("lse_level", values.lse_level);
  field.read("lse_spread", values.lse_spread);
  field.read("lse_gap", values.lse_gap);
  field.read("pattern", values.pattern);
  field.read("gain", values.gain);
  field.read("empty", values.empty);
  field.read("empty_lse", values.empty_lse);
  field.read("empty_output", values.empty_output);
}

Json merge_values_json(const MergeValues& values) {
  const MergeValues usual;
  Json json = Json::object();
  put(json, "seed", values.seed);
  put(json, "lse_level", values.lse_level);
  put(json, "lse_spread", values.lse_spread, usual.lse_spread);
  put(json, "lse_gap", values.lse_gap, usual.lse_gap);
  put(json, "pattern", values.pattern);
  put(json, "gain", values.gain, usual.gain);
  put(json, "empty", values.empty, usual.empty);
  put(json, "empty_lse", values.empty_lse, usual.empty_lse);
  if (values.empty_output) json["empty_output"] = json_of(*values.empty_output);
  return json;
}

void read_merge_features(const Field& root, Contract& contract) {
  Features without;
  root.read("without", without);
  root.read("always", contract.always);
  if (!Features{Feature::lse}.has_all(contract.always)) root.at("always").refuse("can only have lse");
  const Features claimed = root.at("features").as<Features>() | contract.always;
  if (const Features stray = (claimed | without) - kMergeFeatures; !stray.empty())
    root.refuse(stray.text() + " cannot be said of a subject that merges");
  if (!(claimed & without).empty())
    root.at("without").refuse("contradicts \"features\" on " + (claimed & without).text());
  contract.features = (kExpectedOfMerges | claimed) - without;
  if (const Features idle = claimed & Features{Feature::plus_infinity, Feature::dirty_empty};
      !idle.empty() && without.has_all({Feature::one_empty, Feature::both_empty}))
    root.at("features").refuse("has " + idle.text() + ", but no part is ever empty");
  if (contract.has(Feature::fp32_partials) && contract.dtypes == EnumSet{Dtype::fp32})
    root.at("features").refuse(R"(has fp32_partials, so "dtypes" must have a 16-bit type)");
}

}  // namespace

MergeCase read_merge(const Field& field) {
  field.expect_keys(
      {"tokens", "heads", "head_dim", "dtype", "fp32_partials", "with_lse", "values", "placement"});
  MergeCase c;
  field.at("tokens").read(c.tokens);
  field.read("heads", c.heads);
  field.read("head_dim", c.head_dim);
  field.read("dtype", c.dtype);
  field.read("fp32_partials", c.fp32_partials);
  field.read("with_lse", c.with_lse);
  if (const auto values = field.find("values")) read_merge_values(*values, c.values);
  if (const auto placement = field.find("placement")) {
    placement->expect_keys({"a", "b", "out", "a_lse", "b_lse", "lse", "guard", "launch"});
    for (const MergeTensor tensor : every<MergeTensor>()) {
      if (const auto layout = placement->find(name_of(tensor))) c.layout(tensor) = read_layout(*layout);
    }
    placement->read("guard", c.guard);
    placement->read("launch", c.launch);
  }
  return c;
}

Json merge_json(const MergeCase& c) {
  Json json{{"tokens", c.tokens}, {"heads", c.heads}, {"head_dim", c.head_dim}, {"dtype", json_of(c.dtype)}};
  put(json, "fp32_partials", c.fp32_partials);
  put(json, "with_lse", c.with_lse);
  if (c.values != MergeValues{}) json["values"] = merge_values_json(c.values);
  Json placement = Json::object();
  for (const MergeTensor tensor : every<MergeTensor>()) {
    if (c.layout(tensor) != Layout{}) placement[std::string(name_of(tensor))] = layout_json(c.layout(tensor));
  }
  put(placement, "guard", c.guard);
  put(placement, "launch", c.launch);
  if (!placement.empty()) json["placement"] = std::move(placement);
  return json;
}

Contract read_merge_contract(const Field& root) {
  root.expect_keys({"features", "without", "always", "dtypes", "head_dims", "max_tokens", "max_heads",
                    "max_work", "alignment", "index_alignment", "strided_columns", "strided_lse", "lse_base",
                    "lse_layout", "empty_lse"});
  Contract contract = usual_merge_contract();
  root.read("dtypes", contract.dtypes);
  if (contract.dtypes.empty() || !kWideDtypes.has_all(contract.dtypes))
    root.at("dtypes").refuse("must list some of " + kWideDtypes.text());
  if (const auto sizes = root.find("head_dims")) {
    contract.head_dims = Contract{}.head_dims;
    read_sizes(*sizes, limits::kHeadSize, contract.head_dims);
  }
  read_merge_features(root, contract);
  for (const auto& [key, most] :
       {std::pair{"max_tokens", &contract.max_q_len}, {"max_heads", &contract.max_heads}}) {
    if (const auto limit = root.find(key))
      *most = static_cast<int>(std::min<std::int64_t>(limit->integer(1, INT64_MAX), *most));
  }
  if (const auto work = root.find("max_work")) contract.max_work = work->integer(1, INT64_MAX);
  for (const auto& [key, bytes] :
       {std::pair{"alignment", &contract.alignment}, {"index_alignment", &contract.index_alignment}}) {
    const auto given = root.find(key);
    if (given) *bytes = static_cast<int>(given->integer(1, 256));
    if (!std::has_single_bit(static_cast<unsigned>(*bytes))) given->refuse("must be a power of two");
  }
  root.read("strided_columns", contract.strided_columns);
  root.read("strided_lse", contract.strided_lse);
  root.read("lse_base", contract.conventions.lse_base);
  root.read("lse_layout", contract.lse_layout);
  root.read("empty_lse", contract.conventions.empty_lse);
  return contract;
}

Json merge_contract_json(const Contract& contract) {
  const Contract usual = usual_merge_contract();
  Json json{{"features", json_of(contract.features - kExpectedOfMerges)}};
  put(json, "without", kExpectedOfMerges - contract.features);
  put(json, "always", contract.always);
  json["dtypes"] = json_of(contract.dtypes);
  json["head_dims"] = sizes_json(contract.head_dims);
  put(json, "max_tokens", contract.max_q_len, usual.max_q_len);
  put(json, "max_heads", contract.max_heads, usual.max_heads);
  put(json, "max_work", contract.max_work, usual.max_work);
  put(json, "alignment", contract.alignment, usual.alignment);
  put(json, "index_alignment", contract.index_alignment, usual.index_alignment);
  put(json, "strided_columns", contract.strided_columns);
  put(json, "strided_lse", contract.strided_lse);
  put(json, "lse_base", contract.conventions.lse_base);
  put(json, "lse_layout", contract.lse_layout);
  put(json, "empty_lse", contract.conventions.empty_lse);
  return json;
}

}  // namespace attnfuzz
