// Cases of the delta rule: their files, their contracts, their generators and the steps that shrink them.
#include <gmock/gmock.h>

#include <set>

#include "harness/delta/logical.hpp"
#include "problem/delta/contract.hpp"
#include "properties/case_source.hpp"
#include "properties/shrink.hpp"
#include "tests/support/errors.hpp"

namespace attnfuzz {
namespace {

constexpr std::array kDeltaContracts{
    R"({"features": ["delta"]})",
    R"({"features": ["delta", "channel_gate", "softplus_gate", "bounded_gate", "growing_state", "l2norm",
        "beta_sigmoid", "negative_eigenvalues", "narrow_gate", "wide_beta", "narrow_state", "v_first", "state_pool",
        "pooled_prefill", "drafts", "null_slots", "has_initial_state"], "algorithm": "recurrent", "alignment": 1,
        "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 256}, "strided_columns": true})",
    R"({"features": ["delta", "channel_gate", "l2norm", "null_slots"], "always": ["state_pool", "drafts", "packed"],
        "without": ["scale", "strong_decay"], "apart": [["channel_gate", "gqa"]], "dtypes": ["bf16"],
        "head_dims": [24, 40], "algorithm": "chunked", "chunk_sizes": [8], "narrow_norm": true, "max_batch": 3,
        "max_len": 5, "max_heads": 2, "null_slot": 0, "alignment": 64})",
    R"({"features": ["delta"], "without": ["packed", "initial_state", "gqa", "v_head_size", "strides"]})"};

Case delta_case(const std::string& members) {
  return parse_case(R"({"format": "attnfuzz-case", "version": 2, "delta": [{)" + members + "}]}");
}

std::string pooled(const std::string& pool, const std::string& sequences) {
  return R"("packed": true, "initial_state": true, "final_state": true, "pool": {"slots": 4)" + pool +
         R"(}, "sequences": [)" + sequences + "]";
}

TEST(DeltaCases, StayInsideTheirContractsCoverThemAndSurviveTheirFiles) {
  for (const char* text : kDeltaContracts) {
    const Contract contract = parse_contract(text);
    EXPECT_EQ(parse_contract(contract_text(contract)), contract);
    const CaseSource source(contract, 3);
    Features used;
    std::set<const Property*> drawn;
    for (int i = 0; i < 90; ++i) {
      const DrawnCase one = source.at(i);
      // Reading a case also validates it.
      ASSERT_EQ(parse_case(case_text(one.c)), one.c);
      ASSERT_EQ(violation(contract, one.c), std::nullopt) << case_text(one.c);
      used = used | features_used(one.c);
      drawn.insert(one.property);
    }
    EXPECT_EQ(used.text(), contract->features.text());
    EXPECT_THAT(drawn, ::testing::IsSupersetOf(source.properties()));
  }
}

TEST(DeltaCases, AreValidEvenIfNoSlotOfATinyStateCanLieFarEnough) {
  const Contract contract = parse_contract(
      R"({"features": ["delta"], "always": ["state_pool"], "without": ["padded_slots"], "head_dims": [1], "max_heads": 2})");
  const CaseSource source(contract, 1);
  int far = 0;
  for (int i = 0; i < 200; ++i) {
    const Case c = source.at(i).c;
    ASSERT_TRUE(is_valid(c)) << case_text(c);
    far += features_used(c).has(Feature::far_offsets) ? 1 : 0;
  }
  EXPECT_GT(far, 0);
}

TEST(DeltaCases, ShrinkToOneTokenAndStayInsideTheirContracts) {
  const Failure failure{.fault = Fault::wrong_state};
  for (const char* text : kDeltaContracts) {
    const Contract contract = parse_contract(text);
    const auto always_fails = [&](const Case& tried) {
      EXPECT_TRUE(is_valid(tried)) << case_text(tried);
      EXPECT_EQ(violation(contract, tried), std::nullopt) << case_text(tried);
      return Outcome{.failure = failure};
    };
    const CaseSource source(contract, 5);
    for (int i = 40; i < 46; ++i) {
      const Case smallest = shrink(source.at(i).c, failure, contract, always_fails).smallest;
      const std::vector<delta::Call>& calls = smallest.as<delta::Case>().calls;
      EXPECT_TRUE(calls.size() == 1 && calls[0].tokens() == 1 && calls[0].model.heads.v == 1)
          << case_text(source.at(i).c) << case_text(smallest);
    }
  }
}

TEST(DeltaCases, AndTheirValuesNeverChange) {
  const CaseSource source(parse_contract(kDeltaContracts[1]), 1);
  std::uint64_t of_cases = 0;
  for (int i = 0; i < 100; ++i) {
    for (const char letter : case_text(source.at(i).c))
      of_cases = mix_bits(of_cases + static_cast<unsigned char>(letter));
  }
  EXPECT_EQ(of_cases, 1694381311576684228U);
  std::uint64_t of_values = 0;
  const auto add = [&](const DenseTensor& tensor) {
    for (const std::byte byte : tensor.bytes()) of_values = mix_bits(of_values + std::to_integer<int>(byte));
  };
  for (
      const std::string options :
      {R"("values": {"seed": 7, "likeness": 0.5, "zero_rows": true})",
       R"("gate": "softplus", "l2norm": true, "values": {"keys": "one_hot", "gates": "spikes", "betas": "steps"})",
       R"("gate": "bounded", "channel_gate": true, "beta_sigmoid": true, "values": {"betas": "small"})"}) {
    const Case c = delta_case(options + R"(, "dtype": "fp32", "heads": {"v": 2, "k_size": 5, "v_size": 3},
        "initial_state": true, "sequences": [{"id": 4, "start": 2, "len": 9}])");
    const delta::LogicalCall logical = delta::StateStore().inputs_of(c.as<delta::Case>().calls[0]);
    for (const auto& [name, tensor] : logical.tensors) add(tensor);
    for (const DenseTensor* tensor : {&logical.a_log, &logical.dt_bias, logical.before.at(0).get()})
      add(*tensor);
  }
  EXPECT_EQ(of_values, 12298325437793358761U);
}

TEST(DeltaCases, NameTheFieldThatTheyRefuse) {
  const std::string one = R"("sequences": [{"len": 1}], )";
  for (const auto& [members, words] : std::initializer_list<std::pair<std::string, const char*>>{
           {one + R"("dtype": "e4m3")", "delta[0].dtype"},
           {one + R"("heads": {"qk": 2, "v": 3})", "delta[0].heads.v: must be a multiple"},
           {one + R"("heads": {"k_size": 513})", "delta[0].heads.k_size"},
           {one + R"("lower_bound": -3)", "delta[0].lower_bound: has no meaning"},
           {one + R"("scale": 0)", "delta[0].scale"},
           {one + R"("gate": "softplus", "values": {"decay": -0.5})", "delta[0].values.decay"},
           {one + R"("placement": {"launch": "graph"})", "delta[0].placement.launch"},
           {one + R"("pool": {"slots": 1})", "delta[0].pool: needs initial_state"},
           {one + R"("l2_norm": true)", R"(did you mean "l2norm")"},
           {R"("sequences": [{"len": 0}])", "delta[0].sequences: must have from 1"},
           {R"("sequences": [{"len": 1}, {"len": 1}])", "sequences[1].id"},
           {R"("sequences": [{"len": 1}, {"id": 1, "len": 2}])", "sequences[1].len"},
           {R"("sequences": [{"len": 1, "new": true}])", "sequences[0].new"},
           {R"("sequences": [{"len": 1, "slots": [0]}])", "sequences[0]: has slots"},
           {pooled("", R"({"len": 1})"), "sequences[0].slots: must list 1"},
           {pooled("", R"({"len": 1, "slots": [4]})"), "sequences[0].slots"},
           {pooled("", R"({"len": 1, "slots": [2]}, {"id": 1, "len": 1, "slots": [2]})"),
            "sequences[1].slots: repeats slot 2"},
           {pooled(R"(, "drafts": 2)", R"({"len": 3, "slots": [0, 1]})"), "sequences[0].len"},
           {pooled(R"(, "drafts": 2)", R"({"len": 1, "slots": [0, 1], "accepted": 3})"),
            "sequences[0].accepted"},
           {pooled(R"(, "drafts": 2)", R"({"len": 1, "slots": [-1, 1]})"),
            "sequences[0].slots: must all be -1"}}) {
    EXPECT_THAT(error_of(delta_case, members), ::testing::HasSubstr(words));
  }
}

TEST(DeltaContracts, NameTheFieldThatTheyRefuse) {
  for (const auto& [members, words] :
       {std::pair{R"("always": ["strides"])", "always: cannot have strides"},
        {R"("always": ["softplus_gate", "bounded_gate"])", "always: has both"},
        {R"("always": ["packed"], "without": ["packed"])", "without: contradicts"},
        {R"("always": ["drafts"])", "drafts cannot be claimed alone"},
        {R"("apart": [["packed", "gqa"]])", "apart: must list"},
        {R"("guess": ["l2norm"])", "guess: can only have"},
        {R"("dtypes": ["e4m3"])", "dtypes: must list"},
        {R"("algorithm": "parallel")", "algorithm"},
        {R"("chunk_sizes": [257])", "chunk_sizes: must list"},
        {R"("null_slot": 1)", "null_slot"},
        {R"("page_sizes": [4])", "page_sizes"}}) {
    EXPECT_THAT(error_of(parse_contract, std::string(R"({"features": ["delta"], )") + members + "}"),
                ::testing::HasSubstr(words));
  }
}

TEST(DeltaContracts, SayWhyACaseIsOutside) {
  const auto why = [](const char* contract, const std::string& members) {
    return violation(parse_contract(contract), delta_case(members)).value_or("inside");
  };
  const auto drafted = [](const std::string& heads, const char* slots) {
    return R"("heads": {"k_size": 24, "v_size": 24)" + heads + ", " +
           pooled(R"(, "drafts": 2)", std::string(R"({"len": 2, "slots": )") + slots + "}");
  };
  const char* narrow = kDeltaContracts[2];
  EXPECT_EQ(why(narrow, drafted("}", "[1, 2]")), "inside");
  EXPECT_EQ(why(narrow, drafted("}", "[1, 0]")), R"("null_slot" is 0, and a sequence uses that slot)");
  EXPECT_EQ(why(narrow, drafted(R"(, "v": 4})", "[1, 2]")), R"("max_heads" is 2, and the case has 4)");
  EXPECT_THAT(why(narrow, drafted(R"(, "v": 2}, "channel_gate": true)", "[1, 2]")),
              ::testing::StartsWith(R"("apart" has)"));
  EXPECT_EQ(why(kDeltaContracts[0], R"("l2norm": true, "sequences": [{"len": 1}])"),
            R"("features" lacks l2norm)");
  EXPECT_THAT(why("{}", R"("sequences": [{"len": 1}])"),
              ::testing::HasSubstr("the case is for a kernel of the delta rule"));
}

}  // namespace
}  // namespace attnfuzz
