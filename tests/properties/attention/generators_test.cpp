#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <numeric>
#include <set>

#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/directed.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/case_gen.hpp"
#include "tests/properties/attention/contracts.hpp"

namespace attnfuzz::attention {
namespace {

/// Any mix of features and limits, as read back from its own text.
Contract draw_contract(Choices& choices) {
  Contract contract = general_contract();
  for (const Feature feature : contract.features.members())
    contract.features.set(feature, !choices.one_in(4));
  for (const Feature feature : {Feature::causal, Feature::top_left, Feature::lse})
    contract.always.set(feature, contract.has(feature) && choices.one_in(4));
  if (choices.one_in(2)) contract.dtypes = {choices.pick({Dtype::fp16, Dtype::fp32})};
  if (choices.one_in(2)) contract.head_dims.listed = {choices.pick({1, 12, 72, 128, 576})};
  contract.page_sizes.multiple_of = choices.pick({1, 16, 256});
  contract.alignment = choices.pick({1, 16, 128});
  for (int* limit : {&contract.max_q_len, &contract.max_kv_len, &contract.max_batch, &contract.max_heads,
                     &contract.max_splits}) {
    if (choices.one_in(4)) *limit = choices.pick({1, 2, 5, 64});
  }
  for (bool* allowed :
       {&contract.strided_columns, &contract.strided_lse, &contract.strided_table,
        &contract.nonpositive_scale, &contract.any_unused_memory, &contract.any_table_padding}) {
    *allowed = choices.one_in(2);
  }
  contract.features = consistent(contract.features);
  return contract_from(contract_text(contract));
}

/// The first cases, and those around the first few planned and serving calls.
std::vector<std::int64_t> some_indices(const Contract& contract) {
  std::vector<std::int64_t> indices(80);
  std::iota(indices.begin(), indices.begin() + 60, 0);
  std::iota(indices.begin() + 60, indices.end(), std::ssize(contract.features.members()) + 100);
  return indices;
}

void check_large_calls(const Contract& contract, int seed) {
  RandomChoices choices(random_for(7, seed));
  for (const Call& call : {draw_extreme_call(choices, contract, seed),
                           draw_serving_call(choices, contract, RunScale(), seed, seed),
                           draw_serving_call(choices, contract, RunScale(Speed::host), seed, seed % 100)}) {
    const Case c{{call}};
    ASSERT_NO_THROW(validate(c)) << contract_text(contract) << describe(c).front();
    ASSERT_EQ(violation(contract, c).value_or(""), "") << contract_text(contract) << describe(c).front();
  }
}

TEST(Generators, KeepEveryCaseValidAndInsideAnyContract) {
  for (int seed = 0; seed < 150; ++seed) {
    RandomChoices choices(random_for(99, seed));
    const Contract contract = draw_contract(choices);
    ASSERT_TRUE(contract_from(contract_text(contract)) == contract) << contract_text(contract);
    ASSERT_NO_FATAL_FAILURE(check_large_calls(contract, seed));
    const CaseSource source(contract, seed);
    for (const std::int64_t index : some_indices(contract)) {
      const auto [property, drawn, is_thinned, is_large] = source.at(index);
      const auto& c = drawn.as<Case>();
      ASSERT_NO_THROW(validate(c)) << contract_text(contract) << case_text(c).substr(0, 3000);
      if (property->leaves_contract) continue;
      ASSERT_EQ(violation(contract, c).value_or(""), "")
          << contract_text(contract) << case_text(c).substr(0, 3000);
    }
  }
}

/// Adds forms, masks, appending, compiling, and rules for lengths.
Contract draw_unusual_contract(Choices& choices) {
  Contract contract = draw_contract(choices);
  contract.form = choices.pick({Form::thd, Form::bshd, Form::bhsd});
  for (const Feature feature : {Feature::bool_mask, Feature::additive_mask, Feature::broadcast_mask})
    contract.features.set(feature, contract.form != Form::thd && !choices.one_in(4));
  contract.features.set(Feature::append, choices.one_in(2));

  contract.always.set(Feature::append, contract.has(Feature::append) && choices.one_in(3));
  for (const LengthRule rule : every<LengthRule>()) contract.lengths.set(rule, choices.one_in(3));
  contract.mask_dtypes.set(Dtype::fp32, choices.one_in(2));
  contract.min_window = choices.between(0, 1);
  contract.cases_per_configuration = choices.pick({1, 4});
  if (choices.one_in(2))
    contract.apart = {{Feature::causal, Feature::bool_mask}, {Feature::softcap, Feature::lse}};
  if (choices.one_in(2)) contract.only_with = {{Feature::window, Feature::causal}};
  for (const Feature feature : {Feature::spare_tokens, Feature::seqused_q})
    contract.features.set(feature, contract.form == Form::thd && choices.one_in(2));
  if (std::min(contract.max_q_len, contract.max_kv_len) >= 64 && choices.one_in(4)) {
    contract.q_len_multiple = choices.pick({1, 4, 16});
    contract.kv_len_multiple = choices.pick({1, 3, 64});
  }
  contract.features = consistent(contract.features);
  return contract_from(contract_text(contract));
}

/// Checks that cases are valid and inside the contract, and that some of them survive being saved.
void check_cases_of(const Contract& contract, int seed, int saved_every) {
  ASSERT_TRUE(contract_from(contract_text(contract)) == contract) << contract_text(contract);
  ASSERT_NO_FATAL_FAILURE(check_large_calls(contract, seed));
  const CaseSource source(contract, seed);
  for (const std::int64_t index : some_indices(contract)) {
    const auto [property, drawn, is_thinned, is_large] = source.at(index);
    const auto& c = drawn.as<Case>();
    ASSERT_NO_THROW(validate(c)) << property->name << contract_text(contract) << case_text(c).substr(0, 3000);
    if (index % saved_every == 0) {
      ASSERT_TRUE(case_from(case_text(c)) == c) << case_text(c).substr(0, 3000);
    }
    if (property->leaves_contract) continue;
    ASSERT_EQ(violation(contract, c).value_or(""), "")
        << property->name << contract_text(contract) << case_text(c).substr(0, 3000);
  }
}

TEST(Generators, KeepEveryCaseValidAndInsideAnUnusualContract) {
  for (int seed = 0; seed < 150; ++seed) {
    RandomChoices choices(random_for(98, seed));
    const Contract contract = draw_unusual_contract(choices);
    ASSERT_NO_FATAL_FAILURE(check_cases_of(contract, seed, 10));
  }
}

/// Adds FP8, MLA, trees, chunks and named caches to either kind.
Contract draw_serving_contract(Choices& choices) {
  using enum Feature;
  Contract contract = choices.one_in(2) ? draw_unusual_contract(choices) : draw_contract(choices);
  for (const Feature feature :
       {chunk, tree, descale, descale_per_head, fp8_kv, fp8_qkv, mla, mla_absorbed, cache_layout})
    contract.features.set(feature, !choices.one_in(4));
  contract.features = consistent(contract.features);
  if (contract.always.has(append)) contract.features.set(mla_absorbed, false);
  if (contract.always.has(top_left)) contract.features.set(tree, false);
  for (const Feature feature : {fp8_kv, fp8_qkv, choices.pick({mla, mla_absorbed}), cache_layout})
    contract.always.set(feature, contract.has(feature) && choices.one_in(5));
  if (contract.always.has(mla)) contract.features.set(mla_absorbed, false);
  if (contract.always.has(mla_absorbed)) contract.features = contract.features - Features{mla, append};
  if (contract.has(fp8_qkv) && choices.one_in(4)) contract.only_with.push_back({fp8_kv, fp8_qkv});
  if (choices.one_in(2)) contract.fp8_head_dims = Sizes{.multiple_of = 16, .max = 128};
  if (choices.one_in(2)) contract.fp8_dtypes = {Dtype::e5m2};
  if (choices.one_in(3)) contract.apart.insert(contract.apart.end(), {{fp8_kv, tree}, {chunk, cache_layout}});
  if (choices.one_in(3) && !contract.always.has_all({mla, fp8_kv})) contract.apart.push_back({mla, softcap});
  if (contract.has(cache_layout))
    contract.cache_layouts = {static_cast<CacheLayout>(choices.between(0, 6)),
                              static_cast<CacheLayout>(choices.between(5, 7))};
  return contract_from(contract_text(contract));
}

TEST(Generators, KeepThinCasesValidAndInsideAnyContract) {
  for (int seed = 0; seed < 3000; ++seed) {
    RandomChoices choices(random_for(55, seed));
    Contract contract = seed % 2 == 0 ? draw_serving_contract(choices) : draw_unusual_contract(choices);
    contract.max_work = 1 << 24;
    const Case c{{draw_thin_call(choices, contract)}};
    ASSERT_NO_THROW(validate(c)) << contract_text(contract) << case_text(c);
    ASSERT_EQ(violation(contract, c).value_or(""), "") << contract_text(contract) << case_text(c);
    ASSERT_LE(work_of(c), kThinAllowance * contract.max_work) << contract_text(contract) << case_text(c);
  }
}

TEST(Generators, GiveASlowDeviceLongSequencesInPlaceOfWhatItCannotAfford) {
  for (const auto& [lengths, longest] : {std::pair{R"(["q_equals_kv"])", 512}, {"[]", 2048}}) {
    const Contract contract = contract_from(
        std::string(
            R"({"dtypes": ["fp16"], "head_dims": [128], "features": [], "max_work": 16777216, "lengths": )") +
        lengths + "}");
    for (const std::uint64_t seed : {1, 2, 3}) {
      const CaseSource usual(contract, seed);
      CaseSource thinning = usual;
      thinning.thin_large_cases();
      int most_keys = 0;
      for (int index = 0; index < 400; ++index) {
        const Case c = case_at(thinning, index);
        EXPECT_EQ(c != case_at(usual, index), work_of(case_at(usual, index)) > contract.max_work);
        if (thinning.at(index).is_thinned) most_keys = std::max(most_keys, extents_of(c.calls).max_kv_len);
      }
      EXPECT_GT(most_keys, longest) << lengths << seed;
    }
  }
}

TEST(Generators, KeepEveryCaseValidAndInsideAServingContract) {
  const char* trials = std::getenv("ATTNFUZZ_TRIALS");
  for (int seed = 0; seed < (trials != nullptr ? std::stoi(trials) : 40); ++seed) {
    RandomChoices choices(random_for(97, seed));
    const Contract contract = draw_serving_contract(choices);
    ASSERT_NO_FATAL_FAILURE(check_cases_of(contract, seed, 5));
  }
}

/// Far pages under a new layout, and masks over lengths that a rule made larger.
TEST(Generators, KeepRareDrawsWithinTheLimits) {
  const auto check = [](int stream, int seed, int index) {
    RandomChoices choices(random_for(stream, seed));
    const Contract contract = stream == 99 ? draw_contract(choices) : draw_unusual_contract(choices);
    EXPECT_NO_THROW(validate(case_at(CaseSource(contract, seed), index))) << seed;
  };
  for (const auto& [seed, index] : {std::pair{2146, 57}, {4396, 39}}) check(99, seed, index);
  for (const auto& [seed, index] : {std::pair{936, 24}, {1164, 54}, {3249, 31}, {2855, 304}, {4275, 775}})
    check(98, seed, index);
}

TEST(Generators, DrawFewConfigurationsForASubjectThatCompiles) {
  const auto configurations = [](int cases_per_configuration) {
    Contract contract = general_contract();
    contract.cases_per_configuration = cases_per_configuration;
    const CaseSource source(contract, 2);
    std::set<Configuration> seen;
    for (int index = 100; index < 1100; ++index) {
      for (const Call& call : case_at(source, index).calls) seen.insert(configuration_of(call));
    }
    return seen.size();
  };
  EXPECT_GT(configurations(1), 900);
  // About 40 of them are those of the large calls, which come in fours.
  EXPECT_LT(configurations(16), 200);
}

TEST(Generators, KeepTheStridesWithinAGroupOfLargeCallsForASlowCompiler) {
  const auto layouts_of_q = [](int cases_per_configuration) {
    Contract contract = general_contract();
    contract.cases_per_configuration = cases_per_configuration;
    const CaseSource source(contract, 2);
    std::vector<Layout> seen;
    for (int index = 100; index < 1100; ++index) {
      if (!source.at(index).is_large) continue;
      const Layout layout = case_at(source, index).calls.front().placement.q;
      if (std::ranges::count(seen, layout) == 0) seen.push_back(layout);
    }
    return seen.size();
  };
  // These calls make only a handful of groups.
  EXPECT_LT(3 * layouts_of_q(400), layouts_of_q(1));
}

TEST(Generators, ReachEveryKindOfMask) {
  std::set<std::string> reached;
  const CaseSource source(dense_contract(), 5);
  for (int index = 0; index < 1000; ++index) {
    const Call call = case_at(source, index).calls.front();
    if (!call.mask) continue;
    const Mask& mask = *call.mask;
    for (const std::string_view name :
         {name_of(mask.type), name_of(mask.pattern), name_of(mask.hidden), name_of(mask.broadcasting)})
      reached.emplace(name);
    for (const Axis axis : mask.broadcast.members()) reached.emplace(name_of(axis));
  }
  EXPECT_EQ(reached.size(), 3 + (every<MaskPattern>().size() - 1) + every<Hidden>().size() +
                                every<Broadcasting>().size() + kMaskAxes.size());
}

TEST(Generators, GiveCasesThatSurviveBeingSaved) {
  for (const Form form : every<Form>()) {
    const Contract contract = widest_contract(form);
    const CaseSource source(contract, 3);
    Features used;
    for (int index = 0; index < 300; ++index) {
      const Case c = case_at(source, index);
      ASSERT_TRUE(case_from(case_text(c)) == c) << case_text(c);
      used = used | features_used(c);
    }
    EXPECT_EQ(used.text(), contract.features.text());
  }
}

TEST(Generators, KeepEveryCaseValidWithTheLargestMultiples) {
  for (const auto& [rows, keys] : {std::pair{1024, 1}, {1, 1024}, {1000, 512}}) {
    for (Contract contract : {general_contract(), widest_contract(Form::bhsd)}) {
      contract.q_len_multiple = rows;
      contract.kv_len_multiple = keys;
      const CaseSource source(contract_from(contract_text(contract)), 1);
      for (int index = 0; index < 1000; ++index) {
        const Case c = case_at(source, index);
        ASSERT_TRUE(is_valid(c)) << rows << " " << keys << " " << index << ": " << describe(c).front();
      }
    }
  }
}

TEST(Generators, GiveTheSameCasesOnEveryMachine) {
  const auto hash_for = [](const Contract& contract) {
    const CaseSource source(contract, 1);
    std::uint64_t hash = 0;
    for (int index = 0; index < 400; ++index) {
      for (const char letter : case_text(source.at(index).c))
        hash = mix_bits(hash + static_cast<unsigned char>(letter));
    }
    return hash;
  };
  // After a deliberate change to the generators, raise the version together with the hashes.
  EXPECT_EQ(kGeneratorVersion, 7);
  EXPECT_EQ(hash_for(general_contract()), 14269074692521938472U);
  EXPECT_EQ(hash_for(widest_contract()), 8738469427387612831U);
  EXPECT_EQ(hash_for(widest_contract(Form::bhsd)), 10036338611397805788U);
}

TEST(Generators, StartWithOneCasePerFeature) {
  for (const Contract& contract : {general_contract(), widest_contract(), widest_contract(Form::bhsd)}) {
    const CaseSource source(contract, 1);
    int index = 0;
    for (const Feature feature : contract.features.members())
      EXPECT_TRUE(features_used(case_at(source, index++)).has(feature)) << name_of(feature);
  }
}

TEST(Generators, GiveEveryGateEachKindOfLargeCall) {
  for (const std::uint64_t seed : {1, 2, 3}) {
    const CaseSource source(general_contract(), seed);
    std::set<std::string> reached;
    for (int index = 0; index < 1000; ++index) {
      const Call call = case_at(source, index).calls.front();
      const Extents most = extents_of(call);
      if (most.max_kv_len > 32768 && call.options.temperature_len > 0)
        reached.insert("keys with a temperature");
      if (most.max_kv_len > 65536) reached.insert("keys");
      if (call.heads.q > 65535) reached.insert("heads");
      if (most.batch * most.max_q_len > INT32_MAX) reached.insert("requests times rows");
      const auto follows = [](const Request& a, const Request& b) { return a.kv_len == b.kv_len + 1; };
      if (most.batch > 16 && std::inner_product(call.requests.begin(), call.requests.end() - 1,
                                                call.requests.begin() + 1, 0, std::plus{}, follows) > 12)
        reached.insert("consecutive lengths");
    }
    EXPECT_EQ(reached.size(), 5U) << seed << ::testing::PrintToString(reached);
  }
}

TEST(Generators, RunADecodeOfAMixedBatchAloneWhereBitsMustNotDependOnTheBatch) {
  Contract contract = general_contract();
  contract.bitwise = {Variation::batch};
  const auto is_prompt = [](const Request& request) { return request.q_len > 64; };
  for (const std::uint64_t seed : {1, 2, 3}) {
    const CaseSource source(contract, seed);
    int pairs = 0;
    for (int index = 0; index < 1000; ++index) {
      const auto [property, drawn, is_thinned, is_large] = source.at(index);
      const auto& c = drawn.as<Case>();
      if (std::string_view(property->name) != "alone-or-batched") continue;
      ASSERT_TRUE(is_valid(c) && !violation(contract, c)) << case_text(c);
      const auto is_lone_decode = [](const Call& call) {
        return call.requests.size() == 1 && call.requests[0].q_len <= 4 && call.requests[0].kv_len > 128;
      };
      const bool has_prompt = std::ranges::any_of(c.calls.front().requests, is_prompt);
      pairs += has_prompt && std::ranges::any_of(c.calls, is_lone_decode) ? 1 : 0;
    }
    EXPECT_GE(pairs, 12) << seed;
  }
}

TEST(Generators, ReachTheEdges) {
  std::map<std::string, int> reached;
  const std::vector<Feature> claimed = general_contract().features.members();
  const CaseSource source(general_contract(), 5);
  for (int index = 100; index < 4100; ++index) {
    const Call call = case_at(source, index).calls.front();
    const Extents extents = extents_of(call);
    const Features used = features_used(call);
    const auto note = [&](std::string_view edge, bool here) { reached[std::string(edge)] += here ? 1 : 0; };
    for (const Feature feature : claimed) note(name_of(feature), used.has(feature));
    for (const ScorePattern pattern : every<ScorePattern>()) {
      // A comb reads back dS, so only backward cases have it.
      if (pattern != ScorePattern::comb)
        note(std::string(name_of(pattern)) + " scores", call.values.scores == pattern);
    }
    for (const ValuePattern pattern : every<ValuePattern>())
      note(std::string(name_of(pattern)) + " V", call.values.v == pattern);
    for (int residue = 0; residue < 64; ++residue)
      note("length mod 64 = " + std::to_string(residue), extents.max_kv_len % 64 == residue);
    note("no requests", call.requests.empty());
    note("keys past 2^16", extents.max_kv_len > 65536);
    note("rows past 2^16", extents.q_rows > 65536);
    note("batch past 2^16", extents.batch > 65535);
    note("heads past 2^16", call.heads.q > 65535);
    note("offsets past 2^32", geometry_of(call, extents, Tensor::k).span > std::int64_t{1} << 32);
    note("more splits than keys", call.placement.splits > extents.max_kv_len);
    note("group of 12 with several KV heads", call.heads.group() == 12 && call.heads.kv > 1);
    note("page size 192", call.placement.paging && call.placement.paging->page_size == 192);
    note("zero scale", call.options.scale == 0.0F);
    note("window of 0", call.options.window_left == 0);
    note("sinks, cap, window and splits",
         used.has_all({Feature::sinks, Feature::softcap, Feature::window, Feature::splits}));
  }
  for (const auto& [edge, count] : reached) EXPECT_GT(count, 0) << edge;
}

}  // namespace
}  // namespace attnfuzz::attention
