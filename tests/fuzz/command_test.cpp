// `attnfuzz fuzz` as a user runs it. Runs are seeded and bounded by executions, so none depends on speed.
#include <gmock/gmock.h>

#include "problem/case.hpp"
#include "problem/result/outcome.hpp"
#include "report/text.hpp"
#include "support/text_file.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;

class Fuzz : public ProgramTest {
 protected:
  Ran run(const std::string& command) const {
    return sh("unset ATTNFUZZ_FUZZERS ATTNFUZZ_CORPUS; mkdir -p tmp; export TMPDIR=$PWD/tmp; " + command);
  }

  void expect_no_verdict(const std::string& command, const char* words) const {
    const Ran ran = run(command);
    EXPECT_EQ(ran.code, 2) << command;
    EXPECT_THAT(ran.out + ran.err, HasSubstr(words)) << command;
  }
};

TEST_F(Fuzz, NamesItsTargetsAndSaysHowToBuildThem) {
  EXPECT_THAT(run("attnfuzz list --device cpu").out, HasSubstr("page-table"));
  expect_no_verdict("attnfuzz fuzz tables",
                    "only: attention, backward, batch-split, case-file, delta, key-lists, merge, page-table, "
                    "recordings, state-slots");
  expect_no_verdict("ATTNFUZZ_FUZZERS=. attnfuzz fuzz case-file", "./run fuzz case-file");
}

#ifdef ATTNFUZZ_TEST_FUZZERS

/// The bin folder of the installation that has the fault.
std::string planted(const std::string& fault) {
  const std::filesystem::path build =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  return report::shell_word((build / "planted" / fault / "bin").string());
}

TEST_F(Fuzz, CountsEveryJobAndWritesOnlyToTheWorkingCorpus) {
  run("mkdir -p seeds/batch-split && printf abc > seeds/batch-split/one");
  Ran ran =
      run("ATTNFUZZ_CORPUS=seeds attnfuzz fuzz batch-split --cases 2001 -j 2 --corpus 'my corpus' --json");
  ASSERT_EQ(ran.code, 0) << ran.out << ran.err;
  const Field fuzzing = ran.subject().at("fuzzing");
  EXPECT_EQ(fuzzing.at("executions").as<int>(), 2001);
  EXPECT_EQ(ran.subject().at("cases").at("passed").as<int>(), 2001);
  EXPECT_GT(fuzzing.at("kept").as<int>(), 10);
  EXPECT_FALSE(std::filesystem::is_empty(folder_ / "my corpus"));
  EXPECT_EQ(run("ls seeds/batch-split").out, "one\n");
  EXPECT_TRUE(std::filesystem::is_empty(folder_ / "tmp"));
}

TEST_F(Fuzz, GivesNoVerdictOnBadUsage) {
  expect_no_verdict("attnfuzz fuzz page-table --subject plain", "takes no --subject");
  expect_no_verdict("attnfuzz fuzz attention --subject planner", "fuzz batch-split");
  expect_no_verdict("attnfuzz fuzz attention --subject merge", "for a merge kernel, fuzz merge");
  expect_no_verdict("ATTNFUZZ_CORPUS=missing attnfuzz fuzz case-file", "is not a folder");
  write("other.txt", "attnfuzz-input attention\nbytes 00\n");
  expect_no_verdict("attnfuzz fuzz case-file --replay other.txt", "is an input of attention");
  write("cut.txt", "attnfuzz-input attention\nbytes 0\n");
  expect_no_verdict("attnfuzz fuzz attention --replay cut.txt", "hexadecimal");
}

TEST_F(Fuzz, GivesNoVerdictIfTheProgramRunsOutOfMemoryOrDoesNothing) {
  const auto with_program = [&](const std::string& script, const char* words) {
    write("attnfuzz_fuzz_case_file", "#!/bin/sh\n" + script);
    expect_no_verdict("chmod +x attnfuzz_fuzz_case_file; ATTNFUZZ_FUZZERS=. attnfuzz fuzz case-file", words);
  };
  with_program("echo 'SUMMARY: libFuzzer: out-of-memory'; exit 71", "out of memory");
  with_program("exit 0", "outside the code under test");
}

TEST_F(Fuzz, StopsOnAnInterruptAndLeavesNothingBehind) {
  const Ran ran = run(R"sh(attnfuzz fuzz batch-split --time 10m -j 2 --corpus "$PWD/kept" &
      until [ -n "$(ls kept 2>/dev/null)" ]; do sleep 0.05; done
      kill -INT $!; wait $!; echo "exit $?"
      grep -ls "$PWD/kep[t]" /proc/[0-9]*/cmdline)sh");
  EXPECT_THAT(ran.out, HasSubstr("interrupted\nexit 2\n"));
  EXPECT_THAT(ran.out, ::testing::Not(HasSubstr("/proc/")));
  EXPECT_TRUE(std::filesystem::is_empty(folder_ / "tmp"));
}

TEST_F(Fuzz, DrivesAStrangersSubjectThroughAWorker) {
  Ran ran = run("attnfuzz fuzz attention --subject subjects/alibi_sign.so --cases 500 --json");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  EXPECT_TRUE(ran.finding().at("needs").as<Features>().has(Feature::alibi));
  EXPECT_EQ(run(ran.finding().at("replay").as<std::string>()).code, 1);

  Ran right = run("attnfuzz fuzz batch-split --subject planner --cases 200 --json");
  ASSERT_EQ(right.code, 0) << right.out << right.err;
  EXPECT_GT(right.subject().at("fuzzing").at("kept").as<int>(), 10) << "traits guide the search";
}

TEST_F(Fuzz, RunsTheBundledMerge) {
  Ran ran = run("attnfuzz fuzz merge --cases 200 --json");
  ASSERT_EQ(ran.code, 0) << ran.out << ran.err;
  EXPECT_EQ(ran.subject().at("fuzzing").at("executions").as<int>(), 200);
  EXPECT_GT(ran.subject().at("features").at("one_empty").as<int>(), 0);
}

TEST_F(Fuzz, FindsAPlantedFaultInAMergeSubject) {
  Ran ran = run(
      "attnfuzz fuzz merge --subject subjects/faulty_merges.so:both_empty_nan --no-seeds --cases 500 --json");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  EXPECT_TRUE(ran.finding().at("needs").as<Features>().has(Feature::both_empty));
  EXPECT_EQ(run(ran.finding().at("replay").as<std::string>()).code, 1);
}

/// The faulty fuzz target beside sound subjects stands for a fault that shows only under sanitizers.
TEST_F(Fuzz, SavesTheInputIfNoSubjectShowsTheFault) {
  const std::string faulty = "export ATTNFUZZ_FUZZERS=" + planted("next_page_id_prefetched") + "; ";
  Ran ran = run(faulty + "attnfuzz fuzz page-table --cases 5000 --out \"it's here\" --json");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  const Field finding = ran.finding();
  EXPECT_THAT(finding.at("detail").as<std::string>(), HasSubstr("heap-buffer-overflow"));
  EXPECT_EQ(finding.at("reproduced").as<int>(), 3);
  EXPECT_EQ(finding.at("case").at("calls").at(0).at("compute").at("requests").size(), 1U);
  EXPECT_THAT(read_file(folder_ / finding.at("file").as<std::string>()), HasSubstr("kv_lens ["));
  const auto replay = finding.at("replay").as<std::string>();
  EXPECT_EQ(run(faulty + replay).code, 1);
  EXPECT_EQ(run(replay).code, 0);
}

TEST_F(Fuzz, SavesTheListsThatAKernelGetsWrong) {
  Ran ran = run(planted("leading_gap_gives_nan") + "/attnfuzz fuzz key-lists --no-seeds --cases 5000 --json");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  const Field finding = ran.finding();
  EXPECT_THAT(finding.at("detail").as<std::string>(), HasSubstr("nan"));
  EXPECT_THAT(finding.at("input").as<std::string>(), HasSubstr("indices[0] ["));
  EXPECT_EQ(run(finding.at("replay").as<std::string>()).code, 1);
  EXPECT_EQ(run("attnfuzz fuzz key-lists --replay " + finding.at("file").as<std::string>()).code, 0);
}

TEST_F(Fuzz, SavesAnInvalidTableThatWasAccepted) {
  Ran ran = run(planted("page_past_pool_accepted") + "/attnfuzz fuzz page-table --cases 5000 --json");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  const Field finding = ran.finding();
  EXPECT_THAT(finding.at("detail").as<std::string>(), HasSubstr("the table was accepted, but"));
  EXPECT_THAT(finding.at("input").as<std::string>(), HasSubstr("changed at"));
  EXPECT_EQ(run(finding.at("replay").as<std::string>()).code, 1);
  EXPECT_EQ(run("attnfuzz fuzz page-table --replay " + finding.at("file").as<std::string>()).code, 0);
}

TEST_F(Fuzz, RunsNothingOtherThanWhatWasAskedFor) {
  Ran ran = run("attnfuzz fuzz attention --replay '" ATTNFUZZ_SOURCE_DIR "/corpus/cases/infiniops-64.json'");
  EXPECT_EQ(ran.code, 2);
  EXPECT_THAT(ran.out, HasSubstr("is a case, not a fuzzer's input"));
  EXPECT_THAT(run("attnfuzz fuzz batch-split --subject planner --subject plain").err,
              HasSubstr("plain: the target batch-split is for a planner"));
  write("planner.json", R"({"features": ["planner"], "without": ["uniform"]})");
  EXPECT_EQ(run("attnfuzz fuzz batch-split --contract planner.json --cases 100").code, 0);
}

TEST_F(Fuzz, LoadsASubjectThatWasBuiltForFuzzing) {
  const std::string library =
      planted("next_page_id_prefetched") + "/../lib/attnfuzz/libattnfuzz_bundled_cpu.so";
  Ran ran = run("attnfuzz fuzz attention --cases 2000 --json --subject " + library + ":plain");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  EXPECT_THAT(ran.finding().at("detail").as<std::string>(), HasSubstr("look_up_key"));
  EXPECT_EQ(run(ran.finding().at("replay").as<std::string>()).code, 1);
}

struct Planted {
  const char* name;
  const char* target;
  Fault fault;
  std::int64_t requests;  ///< The fewest that can show it.
};

class PlantedFaults : public Fuzz, public ::testing::WithParamInterface<Planted> {};

TEST_P(PlantedFaults, AreFoundFromAnEmptyCorpusShrunkAndReplayed) {
  const Planted& fault = GetParam();
  Ran ran = run(planted(fault.name) + "/attnfuzz fuzz " + fault.target + " --no-seeds --cases 5000 --json");
  ASSERT_EQ(ran.code, 1) << ran.out << ran.err;
  SCOPED_TRACE(ran.out);
  const Field finding = ran.finding();
  EXPECT_EQ(finding.at("fault").as<Fault>(), fault.fault);
  const auto file = finding.at("file").as<std::string>();
  const Case c = load_case(folder_ / file);
  EXPECT_EQ(sizes_of(c).at(0).requests, fault.requests);
  EXPECT_EQ(run(finding.at("replay").as<std::string>()).code, 1);
  EXPECT_EQ(run("attnfuzz replay --device cpu " + file).code, 0);
}

INSTANTIATE_TEST_SUITE_P(
    Each, PlantedFaults,
    ::testing::Values(Planted{"uniform_boundary", "batch-split", Fault::wrong_split, 2},
                      Planted{"reorder_loses_request", "batch-split", Fault::wrong_split, 2},
                      Planted{"tail_cut_keeps_kv_len", "batch-split", Fault::wrong_split, 1},
                      Planted{"next_page_id_prefetched", "page-table", Fault::crash, 1}),
    [](const auto& fault) { return std::string(fault.param.name); });

#endif

}  // namespace
}  // namespace attnfuzz::testing
