// An error of the machine gives no verdict, and never makes a run drop a failure that it has seen.
#include <gmock/gmock.h>

#include "harness/device/gpu_code.hpp"
#include "tests/support/attention.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class MachineErrors : public ProgramTest {
 protected:
  static std::string check(const std::string& words) {
    return "attnfuzz check subjects/machine_errors.so:" + words;
  }

  /// Runs the command until the files are there, and then has `act` deal with it. Its process is $run.
  Ran disturbed(const std::string& command, const std::string& ready, const std::string& act) const {
    return sh("rm -f waiting; " + command + " --hang-timeout 1m & run=$!\nuntil " + ready +
              " || ! kill -0 $run; do sleep 0.01; done\n" + act + "; wait $run");
  }
};

TEST_F(MachineErrors, FatBinariesAreFoundInALibrary) {
  const std::string image = std::string("\x50\xed\x55\xba\1\0\x10\0\x08\0\0\0\0\0\0\0", 16) + "12345678";
  write("section", image + std::string(8, '\0') + image);
  ASSERT_EQ(sh("objcopy --add-section .nv_fatbin=section subjects/newer_interface.so with.so").code, 0);
  EXPECT_EQ(fat_binaries_in(folder_ / "with.so"), std::vector(2, image));
  for (const char* other : {"subjects/newer_interface.so", "section", "missing.py:kernel"})
    EXPECT_THAT(fat_binaries_in(folder_ / other), ::testing::IsEmpty());
}

TEST_F(MachineErrors, NoCodeForTheGpuIsNoVerdictHoweverItIsTold) {
  for (const char* subject : {"fails", "refuses", "prints", "aborts"}) {
    expect_no_verdict(
        "WORDS='no kernel image is available for execution on the device' " + check(subject) + " -j 1",
        "Build it for this GPU's architecture");
  }
  EXPECT_EQ(sh("WORDS='warning: CUDA_ERROR_NO_DEVICE' " + check("warns_and_fails --no-shrink -j 1")).code, 1);
  Ran ran = sh("WORDS='an illegal instruction' " + check("aborts --json --no-shrink -j 1"));
  EXPECT_EQ(ran.code, 1);
  EXPECT_THAT(ran.finding().at("detail").as<std::string>(),
              HasSubstr("SIGABRT (Aborted)\nan illegal instruction"));
}

TEST_F(MachineErrors, OnlyASignalOfTheSubjectsOwnIsACrash) {
  for (const std::string signal : {"TERM", "SEGV", "ABRT", "USR1", "XCPU"}) {
    const Ran ran = disturbed(check("waits -j 1"), "[ -s waiting ]", "kill -" + signal + " $(cat waiting)");
    EXPECT_EQ(ran.code, 2) << ran.out;
    EXPECT_THAT(ran.out, HasSubstr("sent SIG" + signal + " from outside"));
  }
  write("one.json", attention::file_of({{.heads = {1, 1, 32, 32}, .requests = {{.q_len = 1, .kv_len = 2}}}}));
  const Ran own = sh("attnfuzz replay one.json --subject subjects/machine_errors.so:terminates_itself");
  EXPECT_EQ(own.code, 1);
  EXPECT_THAT(own.out, HasSubstr("crash   SIGTERM"));
  EXPECT_EQ(sh("attnfuzz replay one.json --subject subjects/machine_errors.so:forks").code, 0);
}

TEST_F(MachineErrors, AWrongResultIsAWarmUpOnlyIfThatCallTuned) {
  const Ran tuned = sh(check("tunes --cases 3 -j 1"));
  EXPECT_EQ(tuned.code, 0);
  EXPECT_THAT(tuned.out, HasSubstr("warm-up 1 wrong result"));
  EXPECT_EQ(sh(check("cold --cases 3 -j 1 --no-shrink")).code, 1);
  const Call call{.heads = {1, 1, 32, 32}, .requests = {{.q_len = 1, .kv_len = 2}}};
  write("two.json", attention::file_of({call, call}));
  EXPECT_EQ(sh("attnfuzz replay two.json --subject subjects/machine_errors.so:wrong_after_tuning").code, 1);
}

TEST_F(MachineErrors, AFailureOutlivesWhateverEndsItsConfirmation) {
  for (const char* act : {"kill -INT $run", "kill -KILL $(cat waiting)"}) {
    sh("rm -rf attnfuzz-out; touch race");
    const Ran ran = disturbed(check("fails_then_waits --cases 1 -j 1"), "[ -s waiting ]", act);
    EXPECT_EQ(ran.code, 1) << ran.out;
    EXPECT_THAT(ran.out, HasSubstr("the run ended before it was reproduced in a fresh worker"));
    EXPECT_THAT(ran.out, Not(HasSubstr("; reproduced in")));
    EXPECT_THAT(sh("cat attnfuzz-out/*.json").out, HasSubstr("\"kv_len\": 37"));
  }
}

TEST_F(MachineErrors, AFailureThatWaitedForItsTurnOutlivesAnInterrupt) {
  const Ran ran = disturbed(check("fails_ahead -j 2"), "[ -s ahead ]", "kill -INT $run");
  EXPECT_EQ(ran.code, 1) << ran.out;
  EXPECT_THAT(ran.out, HasSubstr("first in case 1;"));
}

TEST_F(MachineErrors, OutputThatIsLostIsNoVerdict) {
  for (const std::string words :
       {"contract plain", "list plain", "check plain --cases 1", "--version", "check --help"})
    expect_no_verdict("attnfuzz " + words + " > /dev/full", "cannot write to standard output");
  expect_no_verdict("attnfuzz contract plain >&-", "cannot write to standard output");
}

TEST_F(MachineErrors, AnEarlierPassDoesNotOutliveAFailedStart) {
  const std::string gate = "attnfuzz gate subjects/faulty_cpu.so:right --cases 1 --out=here";
  for (const std::string& start :
       {gate + " --seed abc", gate + " --no-such-flag", std::string("attnfuzz merge --out here"),
        "echo mine > here/junit.xml; " + gate}) {
    ASSERT_EQ(sh(gate).code, 0);
    EXPECT_EQ(sh(start).code, 2);
    EXPECT_THAT(sh("cat here/result.json").out, HasSubstr(R"("status": "no-verdict")")) << start;
    EXPECT_THAT(sh("cat here/summary.md here/report.html").out, Not(HasSubstr("PASS"))) << start;
  }
  EXPECT_EQ(sh("cat here/junit.xml; ls here/*.old").out, "mine\n");
  EXPECT_NE(sh("attnfuzz gate --seed abc; ls attnfuzz-out").code, 0);
}

TEST_F(MachineErrors, AnEditedReportIsKept) {
  const std::string gate = "attnfuzz gate subjects/faulty_cpu.so:right --cases 1";
  const Ran ran = sh(gate + " && echo 'for Monday' >> attnfuzz-out/summary.md && " + gate + " && " + gate);
  EXPECT_EQ(ran.code, 0);
  EXPECT_THAT(ran.err, HasSubstr("is kept as attnfuzz-out/summary.md.old"));
  EXPECT_EQ(sh("grep -rl Monday attnfuzz-out; ls attnfuzz-out | grep -c old").out,
            "attnfuzz-out/summary.md.old\n1\n");
}

}  // namespace
}  // namespace attnfuzz::testing
