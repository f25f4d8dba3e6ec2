// Faults that only large cases, statistics, sanitizers or cases outside the contract show.
#include <gmock/gmock.h>

#include "problem/result/outcome.hpp"
#include "tests/support/attention.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;

class Harness : public ProgramTest {
 protected:
  void expect_wrong(const Call& call, const std::string& subject, const std::string& words) {
    write("case.json", attention::file_of({call}));
    const Ran ran = sh("attnfuzz replay case.json --subject subjects/" + subject);
    EXPECT_EQ(ran.code, 1) << ran.out << ran.err;
    EXPECT_THAT(ran.out, HasSubstr(words));
  }
};

TEST_F(Harness, ReachesPositionsPast15Bits) {
  expect_wrong({.heads = {1, 1, 8, 8},
                .options = {.causal = true},
                .requests = {{.q_len = 1, .kv_len = 32769}},
                .values = {.v = ValuePattern::probe, .probes = {32760}}},
               "position_in_int16.so", "column 0: got 0");
}

TEST_F(Harness, ReachesRequestsPastAGridsLimit) {
  expect_wrong({.heads = {1, 1, 8, 8}, .requests = std::vector(65536, Request{.q_len = 1, .kv_len = 1})},
               "faulty_cpu.so:short_grid", "request 65535, row 0, head 0, column 0: never written");
}

TEST_F(Harness, ReachesOffsetsPast32BitsOnTheGpu) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  expect_wrong({.heads = {1, 1, 32, 32},
                .requests = {{.q_len = 1, .kv_len = 3, .pages = {1 << 23}}},
                .placement = {.paging = Paging{16, (1 << 23) + 1}}},
               "faulty_cuda.so:wraps_offsets", "exact");
  EXPECT_EQ(sh("attnfuzz replay case.json --device cuda").code, 0);
}

TEST_F(Harness, ComparesBitsAloneAndInABatch) {
  Ran ran =
      sh("attnfuzz check --json --cases 60 --property alone-or-batched subjects/faulty_cpu.so:batch_variant");
  ASSERT_EQ(ran.code, 1) << ran.out;
  EXPECT_THAT(ran.finding().at("detail").as<std::string>(), HasSubstr("differ only in batch"));
  EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
}

TEST_F(Harness, SeesATruncatedOutputInsideTheBound) {
  Ran ran = sh("attnfuzz check --json --cases 4 --property accuracy subjects/truncated_output.so");
  ASSERT_EQ(ran.code, 1) << ran.out;
  EXPECT_EQ(ran.finding().at("fault").as<Fault>(), Fault::inaccurate);
  EXPECT_THAT(ran.finding().at("detail").as<std::string>(), HasSubstr("biased towards zero"));
  EXPECT_EQ(ran.subject().at("elements").at("wrong").as<int>(), 0);
  EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
  EXPECT_EQ(sh("attnfuzz replay --subject plain " + ran.finding().at("file").as<std::string>()).code, 0);
}

TEST_F(Harness, FailsOutsideTheContractOnlyIfStrict) {
  const std::string command =
      "attnfuzz check --json --cases 200 subjects/faulty_cpu.so:zero_scale_is_default --property "
      "just-outside --property repeats";
  Ran ran = sh(command);
  ASSERT_EQ(ran.code, 0) << ran.out;
  const Field findings = ran.subject().at("just_outside").at("findings");
  ASSERT_EQ(findings.size(), 1U) << ran.out;
  EXPECT_THAT(findings.at(0).at("contract_hint").as<std::string>(),
              HasSubstr("\"nonpositive_scale\" is false"));
  EXPECT_EQ(sh(findings.at(0).at("replay").as<std::string>()).code, 1);
  EXPECT_EQ(sh(command + " --strict").code, 1);
}

TEST_F(Harness, KeepsCasesOutsideTheContractFromSpoilingThoseInside) {
  Ran ran =
      sh("attnfuzz check --json --cases 200 -j 1 subjects/faulty_cpu.so:holds_a_grudge --property "
         "just-outside --property repeats");
  EXPECT_EQ(ran.code, 0) << ran.out;
  EXPECT_GT(ran.subject().at("just_outside").at("failed").as<int>(), 0);
}

TEST_F(Harness, ZeroesAWorkspaceBeforeEachCallIfAsked) {
  EXPECT_EQ(sh("attnfuzz check --cases 5 --property repeats subjects/faulty_cpu.so:counts_up").code, 0);
}

TEST_F(Harness, NeverPassesACaseThatItCouldNotJudge) {
  Call call{.heads = {1, 1, 32, 32},
            .options = {.scale = 1e9F, .softcap = 1e30F},
            .requests = {{.q_len = 1, .kv_len = 30}}};
  expect_wrong(call, "faulty_cpu.so:writes_nothing", "never written");
  call.options = {};
  write("easy.json", attention::file_of({call}));
  const Ran ran = sh("attnfuzz replay easy.json case.json --subject plain");
  EXPECT_EQ(ran.code, 2);
  EXPECT_THAT(ran.out, HasSubstr("case.json: 100% of the output could not be judged"));
}

TEST_F(Harness, TakesARefusalOutsideTheContractEvenIfStrict) {
  Ran ran =
      sh("attnfuzz check prefill --json --strict --cases 12 --property just-outside --property repeats");
  EXPECT_EQ(ran.code, 0) << ran.out;
  EXPECT_GT(ran.subject().at("just_outside").at("refused").as<int>(), 0);
}

class Sanitizers : public ProgramTest, public ::testing::WithParamInterface<std::string> {};

TEST_P(Sanitizers, ReportWhatLeavesResultsRight) {
  const std::string& tool = GetParam();
  const std::string flags = " --json --subject subjects/faulty_cuda.so:" + tool + " --sanitizer " + tool;
  Call call{.heads = {1, 1, 32, 32}, .requests = {{.q_len = 1, .kv_len = 2}}};
  write("a.json", attention::file_of({call}));
  call.options.causal = true;
  write("b.json", attention::file_of({call}));
  if (!has_gpu()) {
    EXPECT_THAT(sh("attnfuzz replay a.json" + flags).err, HasSubstr("--sanitizer needs a GPU"));
    GTEST_SKIP() << "needs a GPU";
  }
  Ran ran = sh("attnfuzz replay a.json b.json a.json" + flags);
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  EXPECT_EQ(ran.finding().at("fault").as<Fault>(), Fault::sanitizer) << ran.out;
  EXPECT_EQ(ran.finding().at("file").as<std::string>(), "b.json");
  EXPECT_EQ(ran.subject().at("cases").at("passed").as<int>(), 2) << ran.out;
}

INSTANTIATE_TEST_SUITE_P(OnGpu, Sanitizers,
                         ::testing::Values("memcheck", "racecheck", "initcheck", "synccheck"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace attnfuzz::testing
