#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class Campaign : public ProgramTest {
 protected:
  static std::string check(const std::string& words) {
    return "attnfuzz check subjects/faulty_cpu.so:" + words;
  }

  /// Into parts/1, parts/2 and so on.
  void run_shards(const std::string& command, int shards) const {
    const std::string n = std::to_string(shards);
    sh("for i in $(seq " + n + "); do " + command + " --shard $i/" + n + " --out parts/$i; done");
  }

  /// The JSON result, without what differs between two runs of one command.
  std::string essence(const std::string& command) const {
    write("ran.json", sh(command + " --json").json().text());
    return sh(R"sh(sed -E 's/"(seconds|merged_shards)":[^,}]*//g; s/(one|parts|attnfuzz-out)\///g' ran.json)sh")
        .out;
  }

  /// Edits a record, and mends its checksum. gzip ends its output with the CRC-32 of its input.
  void forge(const std::string& record, const std::string& script) const {
    sh("head -c -19 " + record + " | sed '" + script + R"sh(' > body
       crc=$(gzip < body | tail -c 8 | od -An -N4 -tx4)
       { cat body; printf '\nchecksum %s\n' $crc; } > )sh" +
       record);
  }

  /// Runs the command until `ready` holds, and then has `act` deal with its process, $run.
  Ran cut_short(const std::string& command, const std::string& ready, const std::string& act) const {
    return sh(command + " & run=$!\nuntil " + ready + " || ! kill -0 $run; do sleep 0.01; done\n" + act +
              "; wait $run");
  }
};

TEST_F(Campaign, MergedShardsEqualOneRun) {
  for (const char* words : {"two_faults --cases 20", "refuses --cases 30",
                            "zero_scale_is_default --property just-outside --cases 24 --strict",
                            "all_prefill --cases 9 --seed 18446744073709551615"}) {
    sh("rm -rf parts one attnfuzz-out");
    run_shards(check(words), 3);
    EXPECT_EQ(essence("attnfuzz merge parts"), essence(check(words) + " --out one")) << words;
  }
}

TEST_F(Campaign, AMergedFolderStandsAlone) {
  const std::string command =
      R"sh(attnfuzz check "$(printf 'subjects/faulty_cpu.so:<b>&"|`\377')" --cases 8)sh";
  run_shards(command, 2);
  ASSERT_EQ(sh("mv parts fetched && attnfuzz merge fetched/2 fetched/1 --out 'all of it' > log").code, 1);
  EXPECT_THAT(sh("cat all*/junit.xml").out, HasSubstr("<failure message="));
  EXPECT_THAT(sh("cat all*/summary.md").out, HasSubstr("### Fault"));
  EXPECT_THAT(sh("cat all*/report.html").out, HasSubstr("joined from 2 shards"));
  EXPECT_THAT(sh("cat all*/report.html").out, Not(HasSubstr("<b>&")));
  EXPECT_THAT(sh("cat all*/result.json").out, HasSubstr("\"merged_shards\": 2"));
  // A terminal is shown the last byte of that name spelled out.
  const Ran replayed = sh(R"sh(rm -r fetched; sed -n 's/^  replay  //p' log | sed 's/\\xff/\xff/' | sh)sh");
  EXPECT_EQ(replayed.code, 1) << replayed.err;
  EXPECT_THAT(replayed.out, HasSubstr("FAIL  "));
}

TEST_F(Campaign, ShardsOfAGateMergeIntoItsResult) {
  write("attnfuzz.toml",
        "cases = 30\n[[subject]]\nname = 'subjects/faulty_cpu.so:writes_nothing'\n"
        "[[known]]\nreason = 'later'\nwhen = { features = 'softcap' }\n");
  ASSERT_EQ(sh("attnfuzz gate --shard 1/2 --out parts; attnfuzz gate --shard 2/2 --out parts").code, 0);
  EXPECT_EQ(essence("attnfuzz merge parts --out parts"), essence("attnfuzz gate"));
  expect_no_verdict(
      "sed -i s/30/31/ attnfuzz.toml; attnfuzz gate --shard 2/2 --out parts; attnfuzz merge parts",
      "differ in the gate file");
  // The record of an earlier pass does not stand for a shard that cannot start.
  expect_no_verdict("rm attnfuzz.toml; attnfuzz gate --shard 2/2 --out parts; attnfuzz merge parts",
                    "shard 2/2 is missing");
}

TEST_F(Campaign, MergeNamesMissingShardsAndStillShowsFindings) {
  run_shards(check("two_faults --cases 4"), 4);
  Ran ran = sh("attnfuzz merge parts/1 parts/3 --json");
  EXPECT_EQ(ran.code, 2);
  EXPECT_EQ(ran.json().at("trouble").as<std::string>(), "shards 2/4, 4/4 are missing");
  EXPECT_EQ(sh(ran.finding().at("replay").as<std::string>()).code, 1);
  expect_no_verdict("rm -r parts/2; attnfuzz merge parts/1 parts/2 parts/3 parts/4", "shard 2/4 is missing");
  expect_no_verdict(check("right --cases 3 --shard 2/99 --out few; attnfuzz merge few"),
                    "shards 1/99, 3/99 to 99/99 are missing");
  expect_no_verdict("mkdir none; attnfuzz merge none", "no shard's record in none");
}

TEST_F(Campaign, MergeReadsOnceARecordThatTwoPathsReach) {
  ASSERT_EQ(sh(check("right --cases 2 --shard 1/1 --out parts/1")).code, 0);
  EXPECT_EQ(sh("attnfuzz merge parts ./parts/1").code, 0);
}

TEST_F(Campaign, MergeRefusesWhatIsNotOneRun) {
  write("other.json", R"({"dtypes": ["bf16"], "head_dims": [32], "features": []})");
  ASSERT_EQ(sh(check("right --cases 2 --shard 1/2 --out a")).code, 0);
  for (const auto& [words, why] : {std::pair{"right --cases 2 --shard 2/2 --seed 2", "the seed (1 and 2)"},
                                   {"right --cases 2 --shard 2/3", "the number of shards (2 and 3)"},
                                   {"right --cases 3 --shard 2/2", "--cases (2 and 3)"},
                                   {"right --cases 2 --shard 2/2 --strict", "--strict"},
                                   {"right --cases 2 --shard 2/2 --contract other.json", "the contract of"},
                                   {"refuses --cases 2 --shard 2/2", "the subjects"},
                                   {"right --cases 2 --shard 1/2", "shard 1/2 is given twice"}})
    expect_no_verdict("rm -rf b; " + check(words) + " --out b; attnfuzz merge a b", why);

  const std::string record = "b/shard-2-of-2.record";
  ASSERT_EQ(sh("rm -r b; " + check("right --cases 2 --shard 2/2 -j 1 --out b; attnfuzz merge a b")).code, 0);
  for (const char* damage : {"head -c 300", "head -c 0", "sed 's/$/\\r/'", "sed s/matches/patches/"})
    expect_no_verdict(
        "mkdir -p c; " + (damage + (" < " + record)) + " > c/shard-2-of-2.record; attnfuzz merge a c",
        "c/shard-2-of-2.record is damaged");
  EXPECT_THAT(sh("cat attnfuzz-out/result.json").out, HasSubstr("no-verdict"));
  expect_no_verdict("echo mine > attnfuzz-out/summary.md; attnfuzz merge a b", "will not be overwritten");
}

TEST_F(Campaign, AnEarlierReleasesShardsMergeButAreNotMixedWithOurs) {
  const std::string command = check("two_faults --cases 8");
  const std::string older = "2s/^[0-9]*:" ATTNFUZZ_VERSION "/5:0.0.1/";
  run_shards(command, 2);
  const std::string whole = essence("attnfuzz merge parts");
  forge("parts/1/shard-1-of-2.record", older);
  expect_no_verdict("attnfuzz merge parts", "differ in the release of attnfuzz (0.0.1 and ");
  expect_no_verdict(command + " --shard 1/2 --out parts/1 --resume", "differ in the release");
  forge("parts/2/shard-2-of-2.record", older);
  EXPECT_EQ(essence("attnfuzz merge parts"), whole);
  forge("parts/2/shard-2-of-2.record", "1s/version .*/version 999/");
  expect_no_verdict("attnfuzz merge parts", "is a record of version 999");
}

TEST_F(Campaign, ARecordOfEachVersionOpens) {
  const Ran ran = sh("attnfuzz merge '" ATTNFUZZ_SOURCE_DIR "/tests/cli/records/version-1'");
  EXPECT_EQ(ran.code, 1) << ran.err;
  for (const char* words : {"2 findings; 3 of 12 cases failed", "the causal mask is missing",
                            "row 0, head 0  #.########x###", "got 1.133, exact 0.4849 +/- 0.0057"})
    EXPECT_THAT(ran.out, HasSubstr(words));
  EXPECT_THAT(ran.out, HasSubstr("9 cases, whose types and sizes are not known"));
  EXPECT_EQ(sh("attnfuzz replay attnfuzz-out --subject subjects/faulty_cpu.so:two_faults").code, 1);

  Ran second = sh("attnfuzz merge --json '" ATTNFUZZ_SOURCE_DIR "/tests/cli/records/version-2'");
  EXPECT_EQ(second.code, 1) << second.err;
  EXPECT_EQ(second.subject().at("scope").at("tested").at("head_sizes").text(), "[[32,32]]");

  Ran third = sh("attnfuzz merge --json '" ATTNFUZZ_SOURCE_DIR "/tests/cli/records/version-3'");
  EXPECT_EQ(third.code, 1) << third.err;
  EXPECT_THAT(third.finding().at("boundaries").text(), HasSubstr("kv_len"));

  const Ran fourth = sh("attnfuzz merge '" ATTNFUZZ_SOURCE_DIR "/tests/cli/records/version-4'");
  EXPECT_EQ(fourth.code, 1) << fourth.err;
  for (const char* words : {"the state of sequence 0", "the kernel is chunked", "only the statistical test",
                            "gradients: attnfuzz does not check"})
    EXPECT_THAT(fourth.out, HasSubstr(words));
}

TEST_F(Campaign, AResultOfTheFirstReleaseIsStillKnownAsOne) {
  ASSERT_EQ(sh("mkdir attnfuzz-out; cp '" ATTNFUZZ_SOURCE_DIR
               "/tests/cli/records/result-1.json' attnfuzz-out/result.json")
                .code,
            0);
  EXPECT_EQ(
      sh("cp attnfuzz-out/result.json first; attnfuzz gate subjects/faulty_cpu.so:two_faults --cases 1").code,
      1);
  EXPECT_EQ(sh("cmp first attnfuzz-out/result.json.old && cp first attnfuzz-out/first.json").code, 0);
  EXPECT_EQ(sh("attnfuzz replay attnfuzz-out --subject subjects/faulty_cpu.so:right").code, 0);
  // Programs that read a result find every key that it had.
  const auto first = nlohmann::json::parse(sh("cat first").out).flatten();
  const auto now =
      nlohmann::json::parse(sh("attnfuzz gate subjects/faulty_cpu.so:right --cases 2 --json").out).flatten();
  for (const auto& entry : first.items()) EXPECT_TRUE(now.contains(entry.key())) << entry.key();
  EXPECT_EQ(now["/version"], first["/version"]);
}

TEST_F(Campaign, AChangedKernelIsNotTakenForTheOldOne) {
  const std::string command = "attnfuzz check ./mine.so:right --cases 4 --resume --out parts --shard ";
  ASSERT_EQ(sh("cp subjects/faulty_cpu.so mine.so && " + command + "1/2 && echo >> mine.so").code, 0);
  expect_no_verdict(command + "1/2", "differ in the build of ./mine.so:right");
  expect_no_verdict(command + "2/2; attnfuzz merge parts", "--mixed-builds");
  const Ran ran = sh("attnfuzz merge parts --mixed-builds");
  EXPECT_EQ(ran.code, 0);
  EXPECT_THAT(ran.out, HasSubstr("different builds"));
}

TEST_F(Campaign, AMergePassesOnlyIfSomethingWasJudged) {
  run_shards(check("right --cases 1"), 2);
  EXPECT_EQ(sh("attnfuzz merge parts").code, 0);
  expect_no_verdict(
      check("right --property just-outside --cases 2 --shard 1/1 --out apart > log; attnfuzz merge apart"),
      "nothing was judged");
}

TEST_F(Campaign, AResumedRunEqualsAnUnbrokenOne) {
  const std::string command = check("right subjects/faulty_cpu.so:two_faults --cases 12");
  const std::string whole = essence(command + " --out one");
  for (const std::string signal : {"INT", "TERM", "KILL"}) {
    const std::string part = command + " --resume --out parts";
    sh("rm -rf parts");
    cut_short(part, "grep -qs 'replay parts/' parts/*.record", "kill -" + signal + " $run");
    EXPECT_EQ(essence(part), whole) << signal;
  }
  EXPECT_THAT(sh(command + " --resume --out parts").out, HasSubstr("Nothing is left to run after 24 cases"));
  EXPECT_EQ(essence("attnfuzz merge parts"), whole);
}

TEST_F(Campaign, AFailureThatShowedOnceOutlivesAKill) {
  const std::string command = check("fails_once --cases 30 -j 1 --hang-timeout 1h --resume");
  sh("touch race stall");
  EXPECT_EQ(cut_short(command, "[ $(cat stalled | wc -l) -ge 2 ]", "kill -KILL $run").code, 137);
  expect_no_verdict("attnfuzz merge attnfuzz-out",
                    "shard 1/1 in attnfuzz-out/shard-1-of-1.record did not finish");
  const Ran ran = sh("rm stall; " + command);
  EXPECT_EQ(ran.code, 1);
  EXPECT_THAT(ran.out, HasSubstr("reproduced in 0 of 3"));
}

TEST_F(Campaign, AJobWhoseEveryProcessIsTerminatedHasNoFinding) {
  const std::string command = check("fails_once --cases 9 -j 1 --hang-timeout 1h --resume");
  sh("touch stall");
  // The worker first, and the program only once it has seen that.
  const Ran ran =
      cut_short(command, "[ -s stalled ]",
                "worker=$(cat stalled); kill $worker; while kill -0 $worker; do :; done; kill $run");
  EXPECT_EQ(ran.code, 2) << ran.out;
  EXPECT_EQ(sh("rm stall; " + command).code, 0);
}

TEST_F(Campaign, NoRecordIsLostAndNoOtherFileOverwritten) {
  const std::string command = check("right --cases 2 --shard 1/2");
  ASSERT_EQ(sh(command + " && cp attnfuzz-out/*.record first").code, 0);
  expect_no_verdict(command + " --seed 2 --resume", "cannot resume");
  EXPECT_THAT(sh(command + " --seed 2").err, HasSubstr("shard-1-of-2.record.old"));
  EXPECT_EQ(sh("cmp first attnfuzz-out/shard-1-of-2.record.old").code, 0);
  write("attnfuzz-out/shard-1-of-2.record", "mine");
  expect_no_verdict(command, "will not be overwritten");
  expect_no_verdict(command + " --resume", "is damaged");
  EXPECT_EQ(sh("cat attnfuzz-out/shard-1-of-2.record").out, "mine");
}

}  // namespace
}  // namespace attnfuzz::testing
