// Subjects of the delta rule, through the program.
#include <gmock/gmock.h>

#include "problem/case.hpp"
#include "problem/delta/contract.hpp"
#include "problem/result/outcome.hpp"
#include "tests/support/program.hpp"

namespace attnfuzz::testing {
namespace {

using ::testing::HasSubstr;

class Deltas : public ProgramTest {
 protected:
  Ran check(const std::string& name, const std::string& flags = "--json") const {
    return sh("attnfuzz check --jobs 1 --cases 40 --fail-fast " + flags +
              " subjects/faulty_deltas.so:" + name);
  }
};

TEST_F(Deltas, ThatAreRightPassAndTheResultSaysWhatWasAssumedAndLeftOut) {
  Ran ran = check("right");
  ASSERT_EQ(ran.code, 0) << ran.out << ran.err;
  for (const char* feature : {"drafts", "has_initial_state", "padded_slots", "empty_requests"})
    EXPECT_GT(ran.subject().at("features").at(feature).as<int>(), 0);
  const Field scope = ran.subject().at("scope");
  EXPECT_EQ(scope.at("tested").at("assumed").text(), R"(["the kernel is recurrent, as its contract says"])");
  EXPECT_THAT(scope.at("not_tested").at("never_checked").text(), HasSubstr("gradients"));
  // Only the bound of a chunked kernel has a statistical test beside it.
  EXPECT_EQ(scope.at("tested").at("share_judged_only_statistically").as<float>(), 0);
}

TEST_F(Deltas, InChunksAreJudgedPartlyByTheStatisticalTestAndTheVerdictSaysSo) {
  write("long.json",
        R"({"format": "attnfuzz-case", "version": 2, "delta": [{"heads": {"k_size": 16, "v_size": 16},
      "sequences": [{"len": 80}], "values": {"decay": 0.001}}]})");
  const std::string command = "attnfuzz replay --device cpu --subject delta-chunked long.json";
  Ran ran = sh(command + " --json");
  ASSERT_EQ(ran.code, 0) << ran.out << ran.err;
  const auto share = ran.subject().at("scope").at("tested").at("share_judged_only_statistically").as<float>();
  EXPECT_TRUE(share > 0 && share < 1) << share;
  const std::string text = sh(command).out;
  for (const char* words :
       {"the kernel is chunked", "only the statistical test", "gradients: attnfuzz does not"})
    EXPECT_THAT(text, HasSubstr(words));
}

TEST_F(Deltas, ThatStartFromTheWrongStateFailForThatCauseAlone) {
  for (const std::string name : {"stale_slot", "accepted_ignored"}) {
    Ran ran = check(name);
    ASSERT_EQ(ran.code, 1) << name << ran.out << ran.err;
    const Field causes = ran.finding().at("explanation").at("causes");
    ASSERT_EQ(causes.size(), 1) << ran.out;
    EXPECT_EQ(causes.at(0).at("departures").at(0).at("name").as<std::string>(), name);
    const auto smallest = load_case(folder_ / ran.finding().at("file").as<std::string>()).as<delta::Case>();
    EXPECT_TRUE(smallest.calls.size() == 1 && smallest.calls[0].tokens() == 1) << name;
  }
}

TEST_F(Deltas, ThatLeaveAWrongStateFailAlthoughTheirOutputIsRight) {
  const Ran ran = check("state_not_updated", "--out found");
  EXPECT_EQ(ran.code, 1) << ran.err;
  for (const char* words :
       {"the state of sequence 0 after 1 token (slot 1)", "the output is right, and only the state is wrong",
        "the stored state is the initial one"})
    EXPECT_THAT(ran.out, HasSubstr(words));
  Ran again = sh("attnfuzz replay --json found --subject subjects/faulty_deltas.so:state_not_updated");
  EXPECT_EQ(again.finding().at("fault").as<std::string>(), "wrong-state");
  EXPECT_EQ(sh("attnfuzz replay found --device cpu --subject delta-recurrent").code, 0);
}

TEST_F(Deltas, MustLeaveTheRestOfThePoolAlone) {
  for (const auto& [name, words] :
       {std::pair{"writes_other_slot", "slot 0 in the buffer of final_state changed"},
        {"writes_padding", "no element lies there"}}) {
    Ran ran = check(name);
    ASSERT_EQ(ran.code, 1) << name << ran.out << ran.err;
    EXPECT_EQ(ran.finding().at("fault").as<Fault>(), Fault::stray_write);
    EXPECT_THAT(ran.finding().at("detail").as<std::string>(), HasSubstr(words));
  }
}

TEST_F(Deltas, DoNotKeepALibraryOfThePreviousInterfaceFromRunning) {
  const Ran ran = sh("attnfuzz check --jobs 1 --cases 8 subjects/previous_interface.so");
  EXPECT_EQ(ran.code, 0) << ran.out << ran.err;
  EXPECT_THAT(ran.out, HasSubstr("PASS"));
}

}  // namespace
}  // namespace attnfuzz::testing
