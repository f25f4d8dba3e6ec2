// Deliberately wrong subjects are caught, shrunk, saved and replayed.
#include <gmock/gmock.h>

#include <set>

#include "problem/result/outcome.hpp"
#include "tests/support/attention.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;

struct Planted {
  const char* subject;
  const char* flags;
  std::set<Fault> faults;  ///< Any of these.
  const char* needs;       ///< The features left after shrinking.
  int longest;             ///< Of the lengths left.
  const char* words = "";  ///< In the detail.
  const char* cause = "";  ///< The first one's name. Without it there may be none.
  const char* keys = "";   ///< In what the probes say.
};

void PrintTo(const Planted& planted, std::ostream* stream) { *stream << planted.subject; }

std::string first_cause(const Field& finding) {
  const auto explanation = finding.find("explanation");
  if (!explanation || explanation->at("causes").size() == 0) return "";
  const Field departures = explanation->at("causes").at(0).at("departures");
  return departures.at(0).at("name").as<std::string>() + (departures.size() > 1 ? " and another" : "");
}

class Faults : public ProgramTest, public ::testing::WithParamInterface<Planted> {};

TEST_P(Faults, AreCaughtShrunkAndReplayed) {
  const Planted& planted = GetParam();
  if (std::string_view(planted.subject).starts_with("faulty_cuda") && !has_gpu())
    GTEST_SKIP() << "needs a GPU";
  Ran ran = sh(std::string("attnfuzz check --json subjects/") + planted.subject + " " + planted.flags);
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  SCOPED_TRACE(ran.out);
  const Field finding = ran.finding();
  EXPECT_TRUE(planted.faults.contains(finding.at("fault").as<Fault>()));
  EXPECT_EQ(finding.at("needs").as<Features>().text(), planted.needs);
  EXPECT_THAT(finding.at("detail").as<std::string>(), HasSubstr(planted.words));
  EXPECT_EQ(finding.at("reproduced").as<int>(), finding.at("reruns").as<int>());
  EXPECT_GT(ran.subject().at("cases").at("passed").as<int>(), 0);
  EXPECT_EQ(first_cause(finding), planted.cause);
  if (*planted.cause != 0) {
    const auto text = finding.at("explanation").at("causes").at(0).at("text").as<std::string>();
    EXPECT_EQ(text.starts_with("after an earlier call"), finding.at("call").as<int>() > 0) << text;
  }
  if (*planted.keys != 0) {
    EXPECT_THAT(finding.at("explanation").at("keys").at(0).as<std::string>(), HasSubstr(planted.keys));
  }
  EXPECT_TRUE(finding.at("fails_without").as<Features>().empty());

  const Case saved = load_case(folder_ / finding.at("file").as<std::string>());
  for (const Call& call : saved.as<attention::Case>().calls) {
    EXPECT_EQ(call.requests.size(), 1U);
    for (const Request& request : call.requests)
      EXPECT_LE(std::max(request.q_len, request.kv_len), planted.longest);
  }
  Ran again = sh(finding.at("replay").as<std::string>() + " --json");
  ASSERT_EQ(again.code, 1) << again.out << again.err;
  EXPECT_EQ(again.finding().at("fault").as<Fault>(), finding.at("fault").as<Fault>());
  EXPECT_EQ(first_cause(again.finding()), planted.cause);
  EXPECT_EQ(sh("attnfuzz replay " + finding.at("file").as<std::string>() + " --subject plain").code, 0);
}

std::string test_name(const ::testing::TestParamInfo<Planted>& info) {
  const std::string subject = info.param.subject;
  const std::size_t colon = subject.find(':');
  return colon == std::string::npos ? subject.substr(0, subject.find('.')) : subject.substr(colon + 1);
}

const std::set<Fault> kWrong{Fault::wrong_output};

INSTANTIATE_TEST_SUITE_P(
    Mutant, Faults,
    ::testing::Values(
        Planted{"causal_off_by_one.so", "--cases 40", kWrong, "causal", 2, "", "mask_shift",
                "row 0, head 0 also sees key 1"},
        Planted{"page_table_ignored.so", "--cases 40", kWrong, "paged, permuted_pages", 1, "",
                "page_table_ignored"},
        Planted{"dense_q_at_head_size_256.so", "--cases 100", kWrong, "strides", 2},
        Planted{"group_taken_as_power_of_two.so", "--cases 60", kWrong, "gqa", 1, "", "kv_head_first"},
        Planted{"scale_not_in_cache_key.so", "--cases 60 --property call-after-call", kWrong, "scale", 2},
        Planted{"temperature_position.so", "--cases 40", kWrong, "temperature", 4, "",
                "temperature_at_kv_len", "sees the right keys"},
        Planted{"alibi_sign.so", "--cases 40", kWrong, "alibi", 2, "", "alibi_negated"},
        Planted{"missing_barrier.so", "--cases 40", kWrong, "", 8},
        Planted{"page_offset_wraps.so", "--cases 300", kWrong, "paged, permuted_pages, far_offsets", 256}),
    test_name);

INSTANTIATE_TEST_SUITE_P(
    OnCpu, Faults,
    ::testing::Values(
        Planted{"faulty_cpu.so:aborts", "--cases 30", {Fault::crash}, "softcap", 21, "my assertion failed"},
        Planted{"faulty_cpu.so:exits", "--cases 30", {Fault::crash}, "softcap", 21, "exit code 0"},
        Planted{"faulty_cpu.so:hangs", "--cases 8 --hang-timeout 1s", {Fault::hang}, "softcap", 21},
        Planted{"faulty_cpu.so:throws", "--cases 30", {Fault::error}, "softcap", 21, "no such tile"},
        Planted{"faulty_cpu.so:reads_past_v", "--cases 8", {Fault::crash}, "softcap", 21, "SEGV"},
        Planted{"faulty_cpu.so:reads_before_k", "--cases 150", {Fault::crash}, "softcap", 21, "SEGV"},
        Planted{"faulty_cpu.so:needs_zeros", "--cases 30", kWrong, "softcap", 21, "never written"},
        Planted{"faulty_cpu.so:unrepeatable",
                "--cases 60 --property repeats",
                {Fault::bits_differ},
                "softcap, lse",
                21,
                "the calls are the same"},
        Planted{"faulty_cpu.so:stale_between_cases", "--cases 4 --jobs 1", kWrong, "softcap", 2, "exact",
                "no_softcap"},
        Planted{"faulty_cpu.so:writes_q", "--cases 30", {Fault::changed_input}, "softcap", 21, "buffer of q"},
        Planted{"faulty_cpu.so:writes_gap", "--cases 200", {Fault::stray_write}, "softcap, strides", 21},
        Planted{"faulty_cpu.so:lse_in_base_2",
                "--cases 60",
                {Fault::wrong_lse},
                "softcap, lse",
                21,
                "",
                "lse_base_2"},
        Planted{"faulty_cpu.so:writes_nothing", "--cases 30", kWrong, "softcap", 21, "never written"},
        Planted{"faulty_cpu.so:refuses", "--cases 30", {Fault::refusal}, "softcap", 21, "run: not today"},
        Planted{"faulty_cpu.so:fails", "--cases 30", {Fault::error}, "softcap", 21, "run: not today"},
        Planted{"faulty_cpu.so:page_dependent",
                "--cases 20 --property page-order",
                {Fault::bits_differ},
                "lse, paged, permuted_pages",
                8,
                "differ only in page_order"}),
    test_name);

INSTANTIATE_TEST_SUITE_P(
    OnGpu, Faults,
    ::testing::Values(
        Planted{"faulty_cuda.so:reads_past_v",
                "--cases 8",
                {Fault::crash},
                "softcap",
                21,
                "illegal memory access"},
        Planted{"faulty_cuda.so:bakes_lengths", "--cases 12 --property graph-replay", kWrong, "graph", 9,
                "never written"},
        Planted{"faulty_cuda.so:writes_q", "--cases 30", {Fault::changed_input}, "softcap", 21},
        Planted{"faulty_cuda.so:hangs", "--cases 8 --hang-timeout 3s", {Fault::hang}, "softcap", 21},
        Planted{"faulty_cuda.so:bad_launch", "--cases 30", {Fault::error}, "softcap", 21, "invalid"},
        Planted{"faulty_cuda.so:default_stream", "--cases 30 --jobs 1", kWrong, "stream", 1, "never written"},
        Planted{"faulty_cuda.so:waits_in_capture", "--cases 30", {Fault::error}, "graph", 1, "captur"}),
    test_name);

class Findings : public ProgramTest {};

TEST_F(Findings, EachFaultIsReportedOnceAndHidesNoOther) {
  Ran ran = sh("attnfuzz check --json subjects/faulty_cpu.so:two_faults --cases 150");
  ASSERT_EQ(ran.code, 1);
  const Field findings = ran.subject().at("findings");
  ASSERT_EQ(findings.size(), 2U) << ran.out;
  EXPECT_EQ(findings.at(0).at("needs").as<Features>().text(), "causal");
  EXPECT_EQ(first_cause(findings.at(0)), "no_causal");
  EXPECT_EQ(first_cause(findings.at(1)), "no_sinks");
  EXPECT_EQ(findings.at(1).at("needs").as<Features>().text(), "sinks");
  EXPECT_EQ(findings.at(0).at("failing_cases").as<int>() + findings.at(1).at("failing_cases").as<int>(),
            ran.subject().at("cases").at("failed").as<int>());
}

TEST_F(Findings, ARefusalHidesNoWrongAnswerOfTheSameFeature) {
  Ran ran = sh("attnfuzz check --json subjects/faulty_cpu.so:two_faults_of_gqa --cases 60");
  const Field findings = ran.subject().at("findings");
  ASSERT_EQ(findings.size(), 2U) << ran.out;
  EXPECT_EQ(findings.at(0).at("fault").as<Fault>(), Fault::refusal);
  EXPECT_EQ(findings.at(1).at("fault").as<Fault>(), Fault::wrong_output);
  // Of the passing cases alone: a wrong scale leaves some elements just inside their bounds.
  EXPECT_LT(ran.subject().at("elements").at("worst_ratio").as<float>(), 0.99);
}

TEST_F(Findings, FailFastStopsAtTheFirst) {
  Ran ran = sh("attnfuzz check --json --fail-fast subjects/faulty_cpu.so:two_faults plain --cases 150");
  ASSERT_EQ(ran.code, 1);
  EXPECT_EQ(ran.json().at("subjects").size(), 1U);
  EXPECT_EQ(ran.subject().at("findings").size(), 1U);
  EXPECT_EQ(ran.subject().at("cases").at("failed").as<int>(), 1);
  EXPECT_GT(ran.finding().at("shrink").at("runs").as<int>(), 0);
  Ran whole = sh("attnfuzz check --json --no-shrink subjects/faulty_cpu.so:two_faults --cases 150");
  EXPECT_EQ(whole.finding().at("shrink").at("runs").as<int>(), 0);
  EXPECT_EQ(sh(whole.finding().at("replay").as<std::string>()).code, 1);
}

TEST_F(Findings, OneComplaintInTheSameWordsIsOneFinding) {
  Ran ran = sh("attnfuzz check --json subjects/faulty_cpu.so:refuses --cases 300");
  EXPECT_EQ(ran.subject().at("findings").size(), 1U);
  // Shrinking each would have ended the run after twenty.
  EXPECT_GT(ran.finding().at("failing_cases").as<int>(), 30);
}

TEST_F(Findings, ProbesGiveTheDifferenceInKeysAndIdleFeaturesAreToldApart) {
  const Call call{.heads = {1, 1, 32, 32},
                  .options = {.causal = true, .softcap = 30},
                  .requests = {{.q_len = 64, .kv_len = 128}}};
  write("case.json", attention::file_of({call}));
  const Ran ran = sh("attnfuzz replay case.json --subject subjects/faulty_cpu.so:two_faults");
  EXPECT_THAT(ran.out, HasSubstr("\n  cause   the causal mask is missing."));
  EXPECT_THAT(ran.out, HasSubstr("\n  keys    row 0, head 0 also sees keys 65 to 127\n          row 62, head "
                                 "0 also sees key 127\n"));
  EXPECT_THAT(ran.out,
              HasSubstr("\n  needs   causal: the case passes without it; it still fails without softcap\n"));
}

TEST_F(Findings, GetAPageBesideTheirCases) {
  const Ran ran = sh("attnfuzz check subjects/alibi_sign.so --cases 12 --out pages");
  EXPECT_THAT(ran.out, HasSubstr("\nReport: pages/report.html\n"));
  EXPECT_THAT(sh("cat pages/report.html").out, HasSubstr("actual, read back with probe values"));
}

TEST_F(Findings, DoNotDependOnTheNumberOfWorkers) {
  const std::string command = "attnfuzz check subjects/faulty_cpu.so:two_faults --cases 80 --jobs ";
  const std::string without_times = " | sed 's/in [0-9.]* s//'";
  const Ran one = sh(command + "1" + without_times);
  EXPECT_THAT(one.out, HasSubstr("FAIL  subjects/faulty_cpu.so:two_faults  matches-oracle"));
  EXPECT_EQ(sh(command + "5" + without_times).out, one.out);
}

TEST_F(Findings, OfAPlannerAreShrunkAndReplayedToo) {
  using Expected = std::tuple<std::string, Fault, std::size_t>;
  for (const auto& [name, fault, requests] :
       {Expected{"all_prefill", Fault::wrong_split, 1}, Expected{"overruns_order", Fault::crash, 2}}) {
    Ran ran = sh("attnfuzz check --json --cases 6 subjects/faulty_cpu.so:" + name);
    ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
    EXPECT_EQ(ran.finding().at("fault").as<Fault>(), fault);
    const auto file = ran.finding().at("file").as<std::string>();
    EXPECT_EQ(load_case(folder_ / file).as<planner::Case>().requests.size(), requests);
    EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
    EXPECT_EQ(sh("attnfuzz replay " + file).code, 0);
    EXPECT_EQ(sh("attnfuzz replay --subject plain " + file).code, 2);
  }
}

TEST_F(Findings, ReachAPlannersLargeBatches) {
  Ran ran = sh("attnfuzz check --json --cases 24 subjects/faulty_cpu.so:few_decodes");
  ASSERT_EQ(ran.code, 1) << ran.out;
  EXPECT_EQ(
      load_case(folder_ / ran.finding().at("file").as<std::string>()).as<planner::Case>().requests.size(),
      257U);
}

TEST_F(Findings, APlannerMayDifferFromVllm) {
  Ran ran = sh("attnfuzz check --json --cases 1000 subjects/faulty_cpu.so:unlike_vllm");
  EXPECT_EQ(ran.code, 0) << ran.out;
  EXPECT_GT(ran.subject().at("cases").at("unlike_vllm").as<int>(), 0);
}

TEST_F(Findings, TheWrapperItselfIsRight) {
  EXPECT_EQ(sh("attnfuzz check subjects/faulty_cpu.so:right --cases 100").code, 0);
}

TEST_F(Findings, WaitingForTheStreamIsNoFault) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  EXPECT_EQ(sh("attnfuzz check subjects/faulty_cuda.so:waits --cases 60").code, 0);
}

TEST_F(Findings, RunningOutOfMemoryIsNoVerdict) {
  const Ran ran = sh("attnfuzz check subjects/faulty_cpu.so:lacks_memory --cases 30");
  EXPECT_EQ(ran.code, 2);
  EXPECT_THAT(ran.out, HasSubstr("ran out of memory in run: not today"));
}

TEST_F(Findings, ASubjectsWordsCannotSteerTheTerminal) {
  const Ran ran = sh("attnfuzz check subjects/faulty_cpu.so:aborts --cases 8");
  EXPECT_THAT(ran.out, HasSubstr("my assertion failed \\x1b[2J"));
  EXPECT_EQ(ran.out.find('\x1b'), std::string::npos);
}

TEST_F(Findings, TheReplayLineSurvivesOddNames) {
  ASSERT_EQ(sh("cp subjects/alibi_sign.so \"./-it's \\$(touch x).so\"").code, 0);
  Ran ran = sh("attnfuzz check --json --cases 12 --out 'my cases;' ./-it*.so");
  ASSERT_EQ(ran.code, 1) << ran.err;
  EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
  EXPECT_FALSE(std::filesystem::exists(folder_ / "x"));
}

TEST_F(Findings, NeverOverwriteAFile) {
  const std::string command = "attnfuzz check --json --cases 12 subjects/alibi_sign.so";
  const auto first = sh(command).finding().at("file").as<std::string>();
  EXPECT_EQ(sh(command).finding().at("file").as<std::string>(), first);
  write(first, "my own notes");
  EXPECT_NE(sh(command).finding().at("file").as<std::string>(), first);
  EXPECT_EQ(sh("cat " + first).out, "my own notes");
}

}  // namespace
}  // namespace attnfuzz::testing
