#include <gmock/gmock.h>

#include "problem/result/outcome.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class Commands : public ProgramTest {
 protected:
  void expect_bundled_kernels_pass(const std::string& flags, const std::string& device) {
    Ran ran = sh("attnfuzz check --json " + flags);
    ASSERT_EQ(ran.code, 0) << ran.out << ran.err;
    const Field subjects = ran.json().at("subjects");
    ASSERT_EQ(subjects.size(), device == "sm_" ? 18U : 16U);
    for (std::size_t i = 0; i < 5; ++i) {
      EXPECT_THAT(subjects.at(i).at("device").as<std::string>(), HasSubstr(device));
      EXPECT_GT(subjects.at(i).at("properties").at("page-order").at("compared_bitwise").as<int>(), 0);
      for (const Feature feature : every<Feature>()) {
        const auto count = subjects.at(i).at("features").find(name_of(feature));
        EXPECT_TRUE(!count || count->as<int>() > 0) << name_of(feature);
      }
    }
  }
};

std::string one_call(const std::string& compute, const std::string& placement = "{}") {
  return R"({"format": "attnfuzz-case", "version": 1, "calls": [{"compute": {"dtype": "bf16", )" + compute +
         R"(}, "placement": )" + placement + "}]}";
}
const std::string kHeads = R"("heads": {"q": 2, "qk_size": 64}, )";

TEST_F(Commands, BundledKernelsPassOnTheCpuBackEnd) {
  expect_bundled_kernels_pass("--device cpu --cases 70 --seed 7", "CPU back end");
}

TEST_F(Commands, BundledKernelsPassOnTheGpu) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  expect_bundled_kernels_pass("--device cuda --cases 300 --seed 7", "sm_");
}

TEST_F(Commands, TheCorpusPasses) {
  const Ran ran = sh("attnfuzz replay '" ATTNFUZZ_SOURCE_DIR "/corpus/cases'");
  EXPECT_EQ(ran.code, 0) << ran.out << ran.err;
}

TEST_F(Commands, TheExactOracleGivesTheSameVerdicts) {
  EXPECT_EQ(sh("attnfuzz check prefill --oracle exact --cases 3").code, 0);
  EXPECT_EQ(sh("attnfuzz check subjects/causal_off_by_one.so --oracle exact --cases 1").code, 1);
}

TEST_F(Commands, TheGpuOracleGivesTheSameVerdicts) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  EXPECT_EQ(sh("attnfuzz check prefill --oracle gpu --cases 100").code, 0);
  EXPECT_EQ(sh("attnfuzz check subjects/causal_off_by_one.so --oracle gpu --cases 1").code, 1);
}

TEST_F(Commands, ListShowsSubjectsPropertiesAndContracts) {
  const Ran ran = sh("attnfuzz list");
  EXPECT_EQ(ran.code, 0);
  for (const char* word : {"plain", "prefill", "decode", "matches-oracle", "leaves-memory-alone"})
    EXPECT_THAT(ran.out, HasSubstr(word));
  EXPECT_THAT(sh("attnfuzz list decode").out, HasSubstr("\"head_dims\""));
}

TEST_F(Commands, ALibraryForTheGpuIsDescribedWithoutOne) {
  const std::string program = "CUDA_VISIBLE_DEVICES= attnfuzz ";
  Ran complete = sh(program + "contract subjects/gpu_only.so:complete");
  ASSERT_EQ(complete.code, 0) << complete.err;
  EXPECT_EQ(complete.json().at("head_dims").at(0).as<int>(), 96);
  EXPECT_EQ(complete.err, "");

  Ran partial = sh(program + "contract subjects/gpu_only.so:partial");
  ASSERT_EQ(partial.code, 0) << partial.err;
  EXPECT_EQ(partial.json().at("without").at(0).as<std::string>(), "stream");
  EXPECT_FALSE(partial.json().find("head_dims"));
  EXPECT_THAT(partial.err, HasSubstr("gpu_only.so:partial needs a GPU"));
  EXPECT_THAT(partial.err, HasSubstr("probing could not find its head_dims\n"));

  Ran listed = sh(program + "list --json subjects/gpu_only.so");
  ASSERT_EQ(listed.code, 0) << listed.err;
  EXPECT_EQ(listed.json().at("subjects").size(), 2U);
  EXPECT_EQ(listed.subject().at("device").as<std::string>(), "cuda");
  EXPECT_EQ(listed.err, partial.err);

  expect_no_verdict(program + "check subjects/gpu_only.so:complete", "needs a GPU");
  expect_no_verdict(program + "list subjects/gpu_only.so --device cuda", "--device cuda: ");
}

TEST_F(Commands, TheIncludeFolderHasTheHeaderForSubjects) {
  EXPECT_EQ(sh(R"sh(grep ATTNFUZZ_ABI_MAJOR "$(attnfuzz --include-dir)/attnfuzz/subject.h")sh").code, 0);
}

TEST_F(Commands, ShardsPartitionTheCases) {
  const auto judged = [&](const std::string& flags) {
    return sh("attnfuzz check subjects/faulty_cpu.so:right --json --cases 41 " + flags)
        .subject()
        .at("elements")
        .at("judged")
        .as<std::int64_t>();
  };
  EXPECT_EQ(judged("--shard 1/3") + judged("--shard 2/3") + judged("--shard 3/3"), judged(""));
}

TEST_F(Commands, ATimeLimitEndsARunThatHasNoCount) {
  EXPECT_EQ(sh("attnfuzz check subjects/faulty_cpu.so:right --time 3s").code, 0);
}

TEST_F(Commands, ProbingFindsWhatAContractLeavesOut) {
  Ran ran = sh("attnfuzz check subjects/faulty_cpu.so:picky --json --cases 60");
  ASSERT_EQ(ran.code, 0) << ran.out;
  const Field contract = ran.subject().at("contract");
  EXPECT_EQ(contract.at("dtypes").as<std::vector<std::string>>(), std::vector<std::string>{"fp16"});
  EXPECT_EQ(contract.at("head_dims").as<std::vector<int>>(), std::vector{128});
  EXPECT_EQ(contract.at("page_sizes").as<std::vector<int>>(), (std::vector{32, 64, 96, 128, 192, 256, 512}));
  EXPECT_EQ(contract.at("features").as<Features>().text(), "causal, scale, gqa, lse, paged, broadcast_kv");
  EXPECT_EQ(contract.at("always").as<Features>().text(), "causal");
}

TEST_F(Commands, ProbingFindsTheTypesIfOnlyTheyAreLeftOut) {
  write(
      "untyped.json",
      R"({"head_dims": [128], "page_sizes": [32], "features": ["paged", "scale"], "always": ["causal"], "without": ["packed"]})");
  for (const std::string flags : {"", " --property matches-oracle"}) {
    Ran ran =
        sh("attnfuzz check subjects/faulty_cpu.so:picky --contract untyped.json --json --cases 4" + flags);
    ASSERT_EQ(ran.code, 0) << ran.out << ran.err;
    EXPECT_EQ(ran.subject().at("contract").at("dtypes").text(), R"(["fp16"])");
    EXPECT_EQ(ran.subject().at("cases").at("passed").as<int>(), 4);
  }
}

TEST_F(Commands, ProbingLeavesOutWhatAContractExcludes) {
  write("partial.json", R"({"dtypes": ["bf16"], "head_dims": [32], "without": ["softcap", "packed"]})");
  Ran ran = sh("attnfuzz contract plain --contract partial.json");
  const auto features = ran.json().at("features").as<Features>();
  EXPECT_EQ((features & Features{Feature::softcap, Feature::sinks, Feature::packed, Feature::paged}).text(),
            "sinks, paged");
}

TEST_F(Commands, AFolderGivesItsCasesWhateverTheirSuffix) {
  write("one.json", one_call(kHeads + R"("requests": [{"q_len": 1, "kv_len": 4}])"));
  ASSERT_EQ(sh("mkdir all other && cp one.json all/a.json.txt && cp one.json other && ln -s ../other "
               "all/linked && echo notes > all/README")
                .code,
            0);
  EXPECT_THAT(sh("attnfuzz replay all --subject plain").out, HasSubstr("PASS  2 cases"));
}

TEST_F(Commands, AContractFileReplacesTheSubjectsOwn) {
  write("no-cap.json",
        R"({"dtypes": ["bf16"], "head_dims": [32], "features": ["causal"], "max_work": 20000000})");
  EXPECT_EQ(sh("attnfuzz check subjects/faulty_cpu.so:aborts --cases 30 --contract no-cap.json").code, 0);
}

TEST_F(Commands, ARunThatJudgesNothingDoesNotPass) {
  write("empty.json", one_call(kHeads + R"("requests": [{"q_len": 0, "kv_len": 4}])"));
  expect_no_verdict("attnfuzz replay empty.json", "nothing was judged");
  expect_no_verdict("attnfuzz check plain --cases 2 --shard 3/3", "nothing was judged");
  expect_no_verdict("attnfuzz check plain --property repeats --property any-split-count",
                    "lacks the features needed by the property any-split-count");
  EXPECT_EQ(sh("attnfuzz check --property any-split-count --cases 2").code, 0);
}

TEST_F(Commands, ARefusalOutsideTheContractIsNoFault) {
  write("odd.json",
        one_call(R"("heads": {"q": 1, "qk_size": 100}, "requests": [{"q_len": 1, "kv_len": 4}])"));
  expect_no_verdict("attnfuzz replay odd.json --subject prefill", "\"head_dims\" lacks 100");
  EXPECT_EQ(sh("attnfuzz replay odd.json").code, 0);
}

TEST_F(Commands, BadCasesAreNamedByFileAndField) {
  write("falls.json", one_call(kHeads + R"("cu_seqlens_q": [0, 5, 3], "cu_seqlens_k": [0, 5, 9])"));
  expect_no_verdict("attnfuzz replay falls.json",
                    "falls.json: calls[0].compute.cu_seqlens_q[2]: falls from 5 to 3");
  write("huge.json", one_call(kHeads + R"("requests": [{"q_len": 16000000, "kv_len": 16000000}])"));
  expect_no_verdict("attnfuzz replay huge.json", "calls[0].compute.requests: with these lengths");
  expect_no_verdict("attnfuzz replay missing.json", "missing.json: No such file");
  expect_no_verdict("mkdir none && attnfuzz replay none", "holds no cases");
  Ran ran = sh("attnfuzz replay falls.json --json");
  EXPECT_EQ(ran.json().at("status").as<std::string>(), "no-verdict");
}

TEST_F(Commands, BadUsageIsNamed) {
  expect_no_verdict("attnfuzz", "check");
  expect_no_verdict("attnfuzz chekc", "chekc");
  expect_no_verdict("attnfuzz check --cases 0", "--cases must be");
  expect_no_verdict("attnfuzz check --seed -1", "--seed");
  expect_no_verdict("attnfuzz check --time soon", "--time must be");
  expect_no_verdict("attnfuzz check --shard 0/4", "--shard");
  expect_no_verdict("attnfuzz check --device tpu", "auto|cpu|cuda");
  expect_no_verdict("attnfuzz check --property nope", "no property named nope");
  expect_no_verdict("attnfuzz check flash", "neither a file nor a bundled subject");
  expect_no_verdict("touch file && attnfuzz check --out file/below", "cannot create the folder file/below");
  if (has_gpu()) return;
  expect_no_verdict("attnfuzz check --device cuda", "--device cuda: ");
  expect_no_verdict("attnfuzz check plain --oracle gpu", "the GPU oracle needs a");
}

TEST_F(Commands, BadLibrariesAreNamed) {
  expect_no_verdict("attnfuzz check ./missing.so", "missing.so: cannot be read");
  expect_no_verdict("echo text > text.so && attnfuzz check text.so", "is not a shared library");
  expect_no_verdict("head -c 9000 subjects/alibi_sign.so > cut.so && attnfuzz check cut.so", "is truncated");
  expect_no_verdict("attnfuzz check $(ldd $(which attnfuzz) | awk '/libm[.]so/ {print $3}')",
                    "does not export attnfuzz_subject");
  expect_no_verdict("attnfuzz check subjects/newer_interface.so", "interface version 2.0");
  expect_no_verdict("attnfuzz check subjects/older_interface.so", "interface version 1.0");
  expect_no_verdict("attnfuzz check subjects/older_interface.so", "rebuild it with this release's subject.h");
  expect_no_verdict("attnfuzz check subjects/faulty_cpu.so:nobody", "no subject named nobody");
  expect_no_verdict("attnfuzz check subjects/faulty_cpu.so:misspelt", "did you mean \"head_dims\"?");
}

/// Starts a long run whose workers carry a mark, waits until `ready`, sends the signal, and lists marked
/// processes.
std::string signalled(const std::string& subject, const std::string& ready, const std::string& signal) {
  return "MARK=$PWD attnfuzz check subjects/faulty_cpu.so:" + subject +
         " --time 10m --hang-timeout 10m > log & parent=$!\n"
         "marked() { grep -lszx \"MARK=$PWD\" /proc/[0-9]*/environ; }\n"
         "until " +
         ready +
         " || ! kill -0 $parent; do sleep 0.05; done; sleep 0.5\n"
         "kill -" +
         signal +
         " $parent; wait $parent; echo code $?\n"
         "[ " +
         signal +
         " = INT ] || for try in $(seq 100); do [ -n \"$(marked)\" ] && sleep 0.1; done\n"
         "marked; cat log";
}

TEST_F(Commands, CtrlCKeepsFindingsAndLeavesNoWorker) {
  const Ran ran = sh(signalled("writes_q", "ls attnfuzz-out/*.json >/dev/null 2>&1", "INT"));
  EXPECT_THAT(ran.out, HasSubstr("code 1"));
  EXPECT_THAT(ran.out, HasSubstr("replay  attnfuzz replay attnfuzz-out/"));
  EXPECT_THAT(ran.out, Not(HasSubstr("/proc/")));
}

TEST_F(Commands, CtrlCDuringAHangIsNoVerdict) {
  const Ran ran = sh(signalled("hangs", "[ $(marked | wc -l) -ge 3 ]", "INT"));
  EXPECT_THAT(ran.out, HasSubstr("code 2"));
  EXPECT_THAT(ran.out, HasSubstr("interrupted"));
  EXPECT_THAT(ran.out, Not(HasSubstr("/proc/")));
}

TEST_F(Commands, HungWorkersDieWithAKilledParent) {
  const Ran ran = sh(signalled("hangs", "[ $(marked | wc -l) -ge 3 ]", "KILL"));
  EXPECT_THAT(ran.out, HasSubstr("code 137"));
  EXPECT_THAT(ran.out, Not(HasSubstr("/proc/")));
}

TEST_F(Commands, ProgressShowsOnlyOnATerminal) {
  EXPECT_THAT(sh("TERM=xterm script -qec 'attnfuzz check plain --cases 5' /dev/null").out,
              HasSubstr("plain: 1 of 5 cases"));
  EXPECT_EQ(sh("attnfuzz check plain --cases 5").err, "");
}

}  // namespace
}  // namespace attnfuzz::testing
