// Merge cases: their files, their values and their generators.
#include <gmock/gmock.h>

#include "harness/runner.hpp"
#include "properties/case_source.hpp"
#include "tests/support/errors.hpp"

namespace attnfuzz {
namespace {

constexpr std::array kMergeContracts{
    R"({"features": ["merge"]})",
    R"({"features": ["merge", "lse", "plus_infinity", "dirty_empty", "fp32_partials"], "alignment": 1,
        "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 1024}, "strided_columns": true, "strided_lse": true})",
    R"({"features": ["merge", "plus_infinity", "fp32_partials"], "always": ["lse"], "without": ["one_empty", "stream"],
        "dtypes": ["fp16", "fp32"], "head_dims": [3, 72], "max_tokens": 2, "max_heads": 1, "alignment": 64,
        "strided_lse": true, "lse_base": "2", "lse_layout": "th", "empty_lse": "+inf"})"};

Case merge_case(const std::string& members) {
  return parse_case(R"({"format": "attnfuzz-case", "version": 2, "merge": {)" + members + "}}");
}

TEST(MergeCases, StayInsideTheirContractsCoverThemAndSurviveTheirFiles) {
  for (const char* text : kMergeContracts) {
    const Contract contract = parse_contract(text);
    EXPECT_EQ(parse_contract(contract_text(contract)), contract);
    const CaseSource source(contract, 3);
    Features directed;
    for (int i = 0; i < 250; ++i) {
      const Case c = source.at(i).c;
      ASSERT_EQ(parse_case(case_text(c)), c);
      ASSERT_EQ(violation(contract, c), std::nullopt) << case_text(c);
      if (i < std::ssize(contract->features.members())) directed = directed | features_used(c);
    }
    EXPECT_EQ(directed.text(), contract->features.text());
  }
}

TEST(MergeCases, AndTheirValuesNeverChange) {
  const Contract contract = parse_contract(kMergeContracts[1]);
  const CaseSource source(contract, 1);
  std::uint64_t of_cases = 0;
  for (int i = 0; i < 200; ++i) {
    for (const char letter : case_text(source.at(i).c))
      of_cases = mix_bits(of_cases + static_cast<unsigned char>(letter));
  }
  EXPECT_EQ(of_cases, 8903796588946336968U);
  std::uint64_t of_values = 0;
  for (const char* pattern : {"uniform", "weights", "opposite"}) {
    const Case c =
        merge_case(R"("tokens": 9, "heads": 3, "head_dim": 5, "dtype": "fp32", "values": {"seed": 7,
        "lse_level": -3, "empty": ["neither", "a", "b", "both"], "empty_lse": ["-inf", "+inf"], "pattern": ")" +
                   std::string(pattern) + "\"}");
    // With this layout, the log-sum-exps too lie in the order of tokens and heads.
    rehearse(c, parse_contract(R"({"features": ["merge"], "lse_layout": "th"})"),
             [&](const GuardedTensors& tensors) {
               for (const char* name : {"a", "b", "a_lse", "b_lse"}) {
                 for (const std::byte byte : std::as_bytes(tensors[name].before<float>()))
                   of_values = mix_bits(of_values + std::to_integer<int>(byte));
               }
             });
  }
  EXPECT_EQ(of_values, 868865175569087386U);
}

TEST(MergeCases, NameTheFieldThatTheyRefuse) {
  for (const auto& [members, words] :
       {std::pair{R"("tokens": -1)", "merge.tokens"},
        {R"("tokens": 70000, "heads": 70000)", "merge.tokens"},
        {R"("tokens": 1, "head_dim": 0)", "merge.head_dim"},
        {R"("tokens": 1, "dtype": "fp32", "fp32_partials": true)", "merge.fp32_partials"},
        {R"("tokens": 1, "values": {"empty": []})", "merge.values.empty"},
        {R"("tokens": 1, "values": {"lse_gap": -1})", "merge.values.lse_gap"},
        {R"("tokens": 1, "placement": {"launch": "graph"})", "merge.placement.launch"},
        {R"("tokens": 1, "placement": {"lse": {"offset": 4}})", "merge.placement.lse"},
        {R"("tokens": 1, "placement": {"a": {"order": ["head", "token"]}})", "merge.placement.a.order"},
        {R"("tokens": 1, "placement": {"a_lse": {"pad": {"column": 1}}})",
         "merge.placement.a_lse.pad.column"},
        {R"("tokens": 9, "placement": {"b": {"pad": {"token": 100000000}}})", "merge.placement.b: spans"}}) {
    EXPECT_THAT(error_of(merge_case, members), ::testing::HasSubstr(words));
  }
  for (const auto& [text, words] : {std::pair{R"({"features": ["merge", "causal"]})",
                                              "the contract of a merge kernel cannot list causal"},
                                    {R"({"features": ["both_empty"]})", "with the feature merge"},
                                    {R"({"features": ["merge"], "page_sizes": [4]})", "page_sizes"}}) {
    EXPECT_THAT(error_of(parse_contract, text), ::testing::HasSubstr(words));
  }
}

TEST(MergeCases, AreOnlyForSubjectsThatMerge) {
  const Case c = merge_case(R"("tokens": 3, "heads": 2, "values": {"empty": ["b"], "empty_lse": ["+inf"]})");
  EXPECT_EQ(describe(c).at(0), "a merge of 3 tokens, 2 heads of 64, bf16, b empty (LSE +inf, output zeros)");
  EXPECT_EQ(violation(parse_contract(kMergeContracts[0]), c), "\"features\" lacks plus_infinity");
  EXPECT_THAT(violation(parse_contract("{}"), c).value(),
              ::testing::HasSubstr("the case is for a merge kernel, and the subject is an attention kernel"));
}

}  // namespace
}  // namespace attnfuzz
