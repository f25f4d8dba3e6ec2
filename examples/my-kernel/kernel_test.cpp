// CMakeLists.txt defines MINE, MINE_WRONG and CASES as paths.
#include <gtest/gtest-spi.h>

#include <attnfuzz/gtest.hpp>
#include <string>

namespace {

using attnfuzz::gtest::passes_case;
using attnfuzz::gtest::passes_check;
using attnfuzz::gtest::passes_replay;

constexpr const char* kTwoCausalRows = R"({"format": "attnfuzz-case", "version": 1, "calls": [{"compute": {
  "dtype": "bf16", "heads": {"q": 1, "qk_size": 64}, "causal": true, "requests": [{"q_len": 2, "kv_len": 2}]
}}]})";

TEST(Mine, IsRightOnTheCpu) { EXPECT_TRUE(passes_check(MINE, {"--device", "cpu", "--cases", "100"})); }

TEST(Mine, IsRightOnTheGpu) {
  ATTNFUZZ_SKIP_WITHOUT_GPU();
  EXPECT_TRUE(passes_check(MINE, {"--device", "cuda"}));
}

TEST(Mine, PassesItsSavedCases) { EXPECT_TRUE(passes_replay(MINE, CASES)); }

TEST(Mine, HidesTheNextKey) { EXPECT_TRUE(passes_case(MINE, kTwoCausalRows)); }

TEST(WrongVariant, FailsTheSuitesWithACaseToReplay) {
  const testing::AssertionResult result = passes_check(MINE_WRONG, {"--cases", "20"});
  EXPECT_FALSE(result);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "replay attnfuzz-out/causal-", result.message());
}

TEST(WrongVariant, FailsSingleCases) {
  EXPECT_FALSE(passes_replay(MINE_WRONG, CASES "/one-key-past-a-tile.json"));
  EXPECT_FALSE(passes_case(MINE_WRONG, kTwoCausalRows));
}

TEST(NoVerdict, FailsATestThatExpectsAFault) {
  EXPECT_NONFATAL_FAILURE(EXPECT_FALSE(passes_check("./not built; $HOME.so")), "not built; $HOME.so");
  EXPECT_NONFATAL_FAILURE(EXPECT_FALSE(passes_case(MINE, "{")), "no verdict");
}

}  // namespace
