#include <gmock/gmock.h>

#include "tests/support/attention.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

std::string subject(const std::string& name) {
  return "[[subject]]\nname = 'subjects/faulty_cpu.so:" + name + "'\n";
}
std::string known(const std::string& when) {
  return "[[known]]\nreason = 'not done yet'\nwhen = " + when + "\n";
}

class Gate : public ProgramTest {
 protected:
  Ran gate(const std::string& file, const std::string& flags = "") {
    write("attnfuzz.toml", file);
    return sh("attnfuzz gate " + flags);
  }
  std::string report(const std::string& name) { return sh("cat attnfuzz-out/" + name).out; }
  void expect_no_verdict(const std::string& file, const std::string& words, const std::string& flags = "") {
    const Ran ran = gate(file, flags);
    EXPECT_EQ(ran.code, 2) << file;
    EXPECT_THAT(ran.out + ran.err, HasSubstr(words)) << file;
  }
};

TEST_F(Gate, PassesARightSubjectAndWritesItsReports) {
  Ran ran = gate("cases = 30\nseed = 5\n[[subject]]\nname = 'prefill'\n", "--json");
  ASSERT_EQ(ran.code, 0) << ran.out;
  EXPECT_EQ(ran.json().at("seed").as<int>(), 5);
  EXPECT_GT(ran.subject().at("properties").at("saved-cases").at("cases").as<int>(), 0);
  EXPECT_EQ(report("result.json"), ran.out);
  EXPECT_THAT(report("junit.xml"), HasSubstr(R"(failures="0" errors="0")"));
  EXPECT_THAT(report("summary.md"), HasSubstr("| pass    |"));
}

TEST_F(Gate, SaysThatACpuRunDoesNotCoverAKernelForHopper) {
  for (const std::string name : {"prefill", "plain"}) {
    ASSERT_EQ(gate("cases = 5\ncorpus = false\n[[subject]]\nname = '" + name + "'\n", "--device cpu").code,
              0);
    for (const char* file : {"result.json", "junit.xml", "summary.md", "report.html"}) {
      const bool says_so = report(file).find("does not cover the kernel for Hopper") != std::string::npos;
      EXPECT_EQ(says_so, name == "prefill") << name << ", " << file;
    }
  }
}

TEST_F(Gate, FailsAWrongOneWithTheCaseAttached) {
  Ran ran = gate("cases = 30\n" + subject("writes_nothing"), "--json");
  ASSERT_EQ(ran.code, 1) << ran.out;
  EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
  EXPECT_THAT(report("junit.xml"), HasSubstr("<failure message="));
  EXPECT_THAT(report("summary.md"), HasSubstr("\"kv_len\": 21"));

  // Kept as a saved case, it fails a gate whose one generated case would not.
  ASSERT_EQ(sh("mkdir kept && cp " + ran.finding().at("file").as<std::string>() + " kept").code, 0);
  EXPECT_EQ(gate("cases = 1\n" + subject("writes_nothing")).code, 0);
  EXPECT_EQ(gate("cases = 1\nsaved = ['kept']\n" + subject("writes_nothing")).code, 1);
}

TEST_F(Gate, AKnownFailureHidesNoOther) {
  const std::string file = "cases = 80\n" + subject("two_faults") + known("{ features = ['causal'] }");
  Ran ran = gate(file, "--json");
  ASSERT_EQ(ran.code, 1) << ran.out;
  ASSERT_EQ(ran.subject().at("findings").size(), 1U);
  EXPECT_EQ(ran.finding().at("needs").as<std::vector<std::string>>(), std::vector<std::string>{"sinks"});
  const Ran both = gate(file + known("{ features = 'sinks' }"));
  EXPECT_EQ(both.code, 0) << both.out;
  EXPECT_THAT(both.out, HasSubstr("\"not done yet\" still fails"));
}

TEST_F(Gate, AKnownFailureExcusesOnlyItsConditionAndKind) {
  const std::string file = "cases = 100\n" + subject("writes_nothing");
  EXPECT_EQ(gate(file + known("{ features = 'softcap', kv_len = { min = 21 } }")).code, 0);
  EXPECT_EQ(gate(file + known("{ features = 'softcap', kv_len = { min = 40 } }")).code, 1);
  EXPECT_EQ(gate(file + known("{ features = 'softcap' }") + "fault = 'crash'\n").code, 1);
}

TEST_F(Gate, AKnownFailureExcusesNoOtherCallOfItsCase) {
  const Call fine{.heads = {1, 1, 32, 32}, .requests = {{.q_len = 1, .kv_len = 2}}};
  const Call wrong{.heads = fine.heads, .options = {.softcap = 1}, .requests = {{.q_len = 1, .kv_len = 30}}};
  write("two.json", attention::file_of({wrong, fine}));
  const std::string file = "cases = 1\nsaved = 'two.json'\n" + subject("writes_nothing");
  EXPECT_EQ(gate(file + known("{ kv_len = 2 }")).code, 1);
  EXPECT_EQ(gate(file + known("{ kv_len = 30 }")).code, 0);
}

TEST_F(Gate, SkipsNoSavedCaseInSilence) {
  Call call{.heads = {1, 1, 32, 32}, .options = {.scale = 0}, .requests = {{.q_len = 1, .kv_len = 9}}};
  write("kept.json", attention::file_of({call}));
  const std::string file = "cases = 1\nsaved = 'kept.json'\n" + subject("zero_scale_is_default");
  EXPECT_THAT(gate(file).out, HasSubstr("kept.json was skipped: \"nonpositive_scale\" is false"));
  EXPECT_EQ(gate(file, "--strict").code, 1);

  call.options = {};
  call.requests.front().kv_len = 20000;
  write("kept.json", attention::file_of({call}));
  expect_no_verdict(file, "kept.json: was not run");
  // A frozen contract is not held to the subject's own, lower limit.
  write("frozen.json", R"({"dtypes": ["bf16"], "head_dims": [32], "features": [], "max_work": 99000000})");
  EXPECT_EQ(gate(file + "contract = 'frozen.json'\n").code, 0);
}

TEST_F(Gate, AKnownFailureThatPassesIsReportedAndDoesNotFail) {
  const Ran ran = gate("cases = 30\n" + subject("right") + known("{ features = 'softcap' }") +
                       known("{ dtype = 'fp32' }"));
  EXPECT_EQ(ran.code, 0);
  EXPECT_THAT(ran.out, HasSubstr("now passes"));
  EXPECT_THAT(ran.out, HasSubstr("was not reached"));
  EXPECT_THAT(report("summary.md"), HasSubstr("now passes"));
}

TEST_F(Gate, HoldsASubjectToItsFrozenContractAndNeverProbes) {
  expect_no_verdict(subject("picky"), "a gate does not probe");
  ASSERT_EQ(sh("mkdir ci && attnfuzz contract subjects/faulty_cpu.so:picky > ci/picky.json").code, 0);
  const std::string file =
      "cases = 20\n[[subject]]\nname = '../subjects/faulty_cpu.so:picky'\ncontract = 'picky.json'\n";
  write("ci/gate.toml", file);
  EXPECT_EQ(sh("attnfuzz gate --file ci/gate.toml").code, 0);
  ASSERT_EQ(sh("sed -i 's/\"fp16\"/\"bf16\"/' ci/picky.json").code, 0);
  Ran ran = sh("attnfuzz gate --json --file ci/gate.toml subjects/faulty_cpu.so:picky");
  ASSERT_EQ(ran.code, 1) << ran.out;
  EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
}

TEST_F(Gate, GivesNoVerdictWhenCutShortEvenAfterAFinding) {
  const std::string wrong = "cases = 30\n" + subject("writes_q");
  expect_no_verdict("watchdog = '2s'\n" + wrong + subject("hangs"), "the watchdog's time ran out",
                    "--hang-timeout 1h");
  expect_no_verdict(wrong + subject("lacks_memory"), "out of memory");
  EXPECT_THAT(report("junit.xml"), HasSubstr("<error message="));
  if (!has_gpu()) expect_no_verdict("[[subject]]\nname = 'plain'\n", "--device cuda: ", "--device cuda");
}

TEST_F(Gate, NamesWhatIsWrongWithItsFile) {
  EXPECT_THAT(sh("attnfuzz gate").out, HasSubstr("cannot read attnfuzz.toml"));
  const std::string right = subject("right");
  expect_no_verdict("", "names no [[subject]]");
  expect_no_verdict("case = 5\n" + right, R"(attnfuzz.toml: unknown key "case"; did you mean "cases"?)");
  expect_no_verdict("saved = 'nowhere'\n" + right, "cannot read nowhere");
  expect_no_verdict(right, "plain is not a [[subject]]", "plain");
  expect_no_verdict("[[subject]]\nname = './cut.so'\n", "cut.so: cannot be read");
  EXPECT_THAT(report("result.json"), HasSubstr("\"no-verdict\""));
}

TEST_F(Gate, RunsTheFileAndContractsOfTheFirstRelease) {
  Ran ran = sh("attnfuzz gate --json --device cpu --cases 3 --file '" ATTNFUZZ_SOURCE_DIR
               "/tests/problem/released/attnfuzz.toml' prefill planner merge");
  ASSERT_EQ(ran.code, 0) << ran.out << ran.err;
  EXPECT_EQ(ran.json().at("subjects").size(), 3U);
}

TEST_F(Gate, TakesItsFileAsWindowsSavesIt) {
  EXPECT_EQ(gate("\xef\xbb\xbf"
                 "cases = 3\r\n[subject]\r\nname = 'plain'\r\n")
                .code,
            0);
}

TEST_F(Gate, OverwritesOnlyItsOwnReports) {
  const std::string file = "cases = 3\n" + subject("right");
  EXPECT_EQ(gate(file).code, 0);
  EXPECT_EQ(gate(file).code, 0);
  write("attnfuzz-out/summary.md", "my notes");
  expect_no_verdict(file, "summary.md is not a report of attnfuzz");
  EXPECT_EQ(report("summary.md"), "my notes");
  expect_no_verdict(file, "cannot create the folder attnfuzz.toml/out", "--out attnfuzz.toml/out");
}

TEST_F(Gate, KeepsASubjectsNameAsText) {
  ASSERT_EQ(sh(R"sh(attnfuzz gate --cases 8 "$(printf 'subjects/faulty_cpu.so:<b>&"|`\377')")sh").code, 1);
  EXPECT_THAT(report("junit.xml"), HasSubstr(":&#60;b&#62;&#38;&#34;|`\\xff on "));
  EXPECT_THAT(report("junit.xml"), Not(HasSubstr("<b>")));
  EXPECT_THAT(report("summary.md"), HasSubstr(R"(| `` subjects/faulty_cpu.so:<b>&"\x7c`\xff `` |)"));
}

}  // namespace
}  // namespace attnfuzz::testing
