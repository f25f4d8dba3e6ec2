// Backward cases and contracts: their files, their generators, and the errors in them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "properties/case_source.hpp"
#include "tests/support/errors.hpp"

namespace attnfuzz::backward {
namespace {

using testing::HasSubstr;

constexpr const char* kOwnFeatures =
    R"("features": ["strided_dout", "broadcast_dout", "strided_gradients", "dlse", "deterministic")";

std::vector<attnfuzz::Contract> backward_contracts() {
  const std::string sizes = R"({"dtypes": ["fp16", "bf16"], "head_dims": {"multiple_of": 4}, )";
  return {parse_contract(sizes +
                         R"("features": ["causal", "gqa", "lse", "sinks", "paged", "packed", "seqused_q"],
                         "backward": {)" +
                         kOwnFeatures + "]}}"),
          parse_contract(sizes + R"("form": "bhsd", "features": ["lse", "additive_mask", "broadcast_mask"],
                                    "backward": {"with_forward": true, )" +
                         kOwnFeatures + R"(, "dmask"]}})")};
}

TEST(BackwardCases, StayInsideTheContractReachEveryFeatureAndSurviveBeingSaved) {
  for (const attnfuzz::Contract& contract : backward_contracts()) {
    EXPECT_EQ(parse_contract(contract_text(contract)), contract);
    EXPECT_FALSE(contract->has(Feature::paged));
    const CaseSource source(contract, 1);
    Features reached;
    int combs = 0;
    for (int index = 0; index < 200; ++index) {
      const attnfuzz::Case c = source.at(index).c;
      ASSERT_EQ(parse_case(case_text(c)), c);
      EXPECT_EQ(violation(contract, c), std::nullopt) << case_text(c);
      if (index >= 40) reached = reached | features_used(c);
      combs += c.as<Case>().calls.front().call.values.scores == ScorePattern::comb ? 1 : 0;
    }
    EXPECT_GT(combs, 0);
    EXPECT_EQ(((contract->features & kOnlyInBackward) - reached).text(), "");
  }
}

TEST(BackwardCases, ADefaultRunHasLongSumsOverRowsAndOverTheBatch) {
  const CaseSource source(backward_contracts().front(), 1);
  int of_one_key = 0;
  int of_a_sink = 0;
  for (int index = 0; index < 600; ++index) {
    const Pass pass = source.at(index).c.as<Case>().calls.front();
    const Extents extents = extents_of(pass.call);
    of_one_key += extents.max_q_len > 4096 && !pass.call.options.causal ? 1 : 0;
    const bool has_one_sign =
        pass.dout.pattern == ValuePattern::one_sign && pass.call.values.v == ValuePattern::one_sign;
    of_a_sink += extents.q_rows > 8192 && !pass.call.options.sinks.empty() && has_one_sign ? 1 : 0;
  }
  EXPECT_GE(of_one_key, 3);
  EXPECT_GE(of_a_sink, 3);
}

TEST(BackwardCases, ErrorsNameTheField) {
  const auto error_in = [](const std::string& compute, const std::string& rest) {
    return error_of([&] {
      parse_case(
          R"({"format": "attnfuzz-case", "version": 2, "backward": {"call": {"compute": {"dtype": "bf16",
          "heads": {"q": 1, "qk_size": 8}, "requests": [{"q_len": 1, "kv_len": 2}])" +
          compute + "}}" + rest + "}}");
    });
  };
  EXPECT_THAT(error_in("", R"(, "with_dlse": true)"), HasSubstr("backward.with_dlse"));
  EXPECT_THAT(error_in("", R"(, "with_dmask": true)"), HasSubstr("backward.with_dmask"));
  EXPECT_THAT(error_in("", R"(, "dout": {"broadcast": ["batch"]})"), HasSubstr("dO has no axis named batch"));
  EXPECT_THAT(error_in("", R"(, "layouts": {"dk": {"order": ["head"]}})"),
              HasSubstr("backward.layouts.dk.order"));
  EXPECT_THAT(error_in(R"(, "fp8": {"dtype": "e4m3"})", ""),
              HasSubstr("a backward pass cannot have: fp8_kv"));
  EXPECT_THAT(
      error_of([] { parse_contract(R"({"features": ["paged"], "without": ["packed"], "backward": true})"); }),
      HasSubstr("always needs a page table"));
  EXPECT_THAT(error_of([] { parse_contract(R"({"features": ["dlse"], "backward": true})"); }),
              HasSubstr("dlse belongs in"));
}

}  // namespace
}  // namespace attnfuzz::backward
