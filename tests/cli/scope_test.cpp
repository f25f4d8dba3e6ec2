// A verdict says what it covers, and too little evidence is no verdict.
#include <gmock/gmock.h>

#include "tests/support/attention.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class Verdicts : public ProgramTest {
 protected:
  static constexpr const char* kRight = "attnfuzz check subjects/faulty_cpu.so:right -j 1 ";
};

TEST_F(Verdicts, EveryReportStatesTheScope) {
  write("narrow.json", R"({"dtypes": ["bf16"], "head_dims": [32], "features": ["window"], "max_kv_len": 1,
                           "max_q_len": 1, "max_batch": 2, "without": ["stream"]})");
  write("attnfuzz.toml",
        "cases = 20\ncorpus = false\n[[subject]]\nname = 'plain'\ncontract = 'narrow.json'\n");
  const Ran ran = sh("attnfuzz gate --device cpu");
  ASSERT_EQ(ran.code, 0) << ran.out;
  const std::string scope = ran.out.substr(ran.out.find("Scope of plain\n"));
  EXPECT_THAT(scope, ::testing::ContainsRegex("^[^\n]*\n(  [^\n]*\n)+PASS  [^\n]*\n$"));
  for (const std::string& report :
       {scope, sh("cat attnfuzz-out/summary.md").out, sh("cat attnfuzz-out/report.html").out}) {
    for (const char* words :
         {"bf16; head size 32; longest query 1, longest KV 1, largest batch 2", "0% of the cases",
          "not in its contract: fp16, fp32", "max_kv_len 1", "reached by no passing case: window"})
      EXPECT_THAT(report, HasSubstr(words));
  }
  Ran json = sh("cat attnfuzz-out/result.json");
  EXPECT_EQ(json.subject().at("scope").at("tested").at("head_sizes").text(), "[[32,32]]");
  EXPECT_THAT(json.subject().at("scope").at("not_tested").at("contract_limits").text(),
              HasSubstr("without stream"));
}

TEST_F(Verdicts, RefusalsAreNamedAndTablesNeedVerbose) {
  const std::string command = "attnfuzz check subjects/faulty_cpu.so:picky --cases 5 -j 1";
  const Ran ran = sh(command);
  EXPECT_THAT(ran.out, HasSubstr("refused by the subject: bf16, fp32; head sizes 32, 64, 80, 96, 192, 256;"));
  EXPECT_THAT(ran.out, HasSubstr("always causal"));
  EXPECT_THAT(ran.out, Not(HasSubstr("matches-oracle")));
  EXPECT_THAT(sh(command + " --verbose").out, HasSubstr("  ok      matches-oracle"));
}

TEST_F(Verdicts, PropertiesWithoutACaseAreNamed) {
  const std::string command = kRight + std::string("--property matches-oracle --property repeats --cases ");
  EXPECT_THAT(sh(command + "2").out, HasSubstr("properties that had no case: repeats\n"));
  EXPECT_THAT(sh(command + "40").out, Not(HasSubstr("properties that had no case")));
}

TEST_F(Verdicts, ARandomSeedIsPrintedAndResumed) {
  const std::string command = kRight + std::string("--cases 1 --seed random");
  const auto banner = [&](const std::string& flags) { return sh(command + flags + " | head -n 1").out; };
  EXPECT_THAT(banner(""), ::testing::ContainsRegex("seed [0-9]+,"));
  EXPECT_NE(banner(""), banner(""));
  const std::string seed = sh(command + " --resume --json").json().at("seed").text();
  EXPECT_EQ(sh(command + " --resume --json").json().at("seed").text(), seed);
  expect_no_verdict(command + " --shard 1/2", "all shards need the same seed");
  write("attnfuzz.toml", "seed = 'random'\n");
  expect_no_verdict("attnfuzz gate", "`gate --seed random` draws one");
}

TEST_F(Verdicts, MostCasesSkippedIsNoneInOneRunOrInShards) {
  const std::string command = "attnfuzz check subjects/machine_errors.so:slow -j 1 --cases 60";
  Ran whole = sh(command + " --json");
  EXPECT_EQ(whole.code, 2);
  EXPECT_THAT(whole.subject().at("trouble").as<std::string>(), HasSubstr("most cases were skipped"));
  Ran joined = sh("for i in 1 2; do " + command +
                  " --shard $i/2 --out parts > log; done; attnfuzz merge parts --json");
  EXPECT_EQ(joined.code, 2);
  for (const char* key : {"trouble", "scope"})
    EXPECT_EQ(joined.subject().at(key).text(), whole.subject().at(key).text());
}

TEST_F(Verdicts, ATimeLimitMustLeaveEachFeatureItsCase) {
  const std::string hurried = kRight + std::string("--time 1ms");
  expect_no_verdict(hurried, "the time ran out before these claimed features had a case: ");
  expect_no_verdict(hurried + " --property repeats", "the time ran out");
  expect_no_verdict("attnfuzz check planner --time 0.001ms", "the time ran out");
  expect_no_verdict(
      "for i in 1 2; do " + hurried + " --shard $i/2 --out parts > log; done; attnfuzz merge parts",
      "the time ran out");
  EXPECT_EQ(sh(kRight + std::string("--time 1h --cases 2")).code, 0);
}

TEST_F(Verdicts, KnownFailuresMustLeaveSomethingToFail) {
  const std::string file = "cases = 30\n[[subject]]\nname = 'subjects/faulty_cpu.so:writes_nothing'\n";
  const auto known = [](const std::string& when) {
    return "[[known]]\nreason = 'later'\nwhen = " + when + "\n";
  };
  for (const std::string& all : {known("{ batch = { min = 0 } }"),
                                 known("{ features = 'causal' }") + known("{ without = 'causal' }")}) {
    write("attnfuzz.toml", file + all);
    expect_no_verdict("attnfuzz gate", "excuse nearly every case");
  }
}

TEST_F(Verdicts, ASavedCaseWithAnUnjudgedRequestIsNoEvidence) {
  write("vague.json", attention::file_of({{.heads = {1, 1, 32, 32},
                                           .options = {.causal = true, .scale = 1e9F},
                                           .requests = {{.q_len = 1, .kv_len = 30}},
                                           .values = {.scores = ScorePattern::normal}}}));
  Ran ran = sh("attnfuzz replay vague.json --subject plain --device cpu --json");
  EXPECT_EQ(ran.code, 2);
  EXPECT_THAT(ran.subject().at("trouble").as<std::string>(), HasSubstr("of the output could not be judged"));
  EXPECT_EQ(ran.subject().at("cases").at("not_judged").as<int>(), 1);
  EXPECT_EQ(ran.subject().at("features").at("causal").as<int>(), 0);
  EXPECT_EQ(ran.subject().at("scope").at("tested").at("longest_kv").as<int>(), 0);
}

}  // namespace
}  // namespace attnfuzz::testing
