// Counts outcomes into a result, and tells whether two failures are one fault.
#include <gmock/gmock.h>

#include "driver/suite/result_counter.hpp"
#include "driver/triage/triage.hpp"
#include "problem/gate/gate_file.hpp"

namespace attnfuzz {
namespace {

Case capped_case(float softcap, int kv_len) {
  return attention::Case{
      {Call{.options = {.softcap = softcap}, .requests = {{.q_len = 1, .kv_len = kv_len}}}}};
}

TEST(ResultCounter, ExcusesOnlyTheConditionAndKindOfAKnownFailure) {
  const GateFile gate = parse_gate_file(
      "[[subject]]\nname = 'plain'\n[[known]]\nreason = 'later'\nfault = 'wrong-output'\n"
      "when = { features = 'softcap', kv_len = { min = 21 } }\n");
  SubjectResult result;
  ResultCounter counter(result, gate.known);
  const Outcome wrong{Failure{Fault::wrong_output}};
  EXPECT_FALSE(counter.record(capped_case(1, 21), wrong, "matches-oracle"));
  EXPECT_FALSE(counter.record(capped_case(1, 21), {.tally = {.judged = 64}}, "matches-oracle"));
  EXPECT_TRUE(counter.record(capped_case(1, 20), wrong, "matches-oracle"));
  EXPECT_TRUE(counter.record(capped_case(0, 21), wrong, "matches-oracle"));
  EXPECT_TRUE(counter.record(capped_case(1, 21), {Failure{Fault::crash}}, "matches-oracle"));
  EXPECT_EQ((std::array{result.passed, result.excused, result.failed}),
            (std::array<std::int64_t, 3>{1, 1, 3}));
  EXPECT_EQ(result.known.at(0).matched, 3);
  EXPECT_EQ(result.known.at(0).failed, 1);
}

TEST(ResultCounter, DoesNotCountAnUnjudgedCaseAsAPass) {
  SubjectResult result;
  ResultCounter counter(result, {});
  counter.record(capped_case(0, 900), {.unjudged = "the scale is huge"}, "matches-oracle");
  counter.record(capped_case(0, 30), {.tally = {.judged = 64}}, "matches-oracle");
  EXPECT_EQ(result.passed, 1);
  EXPECT_EQ(result.unjudged, 1);
  EXPECT_EQ(result.why_unjudged, "the scale is huge");
  EXPECT_EQ(result.scope.tested.longest_kv, 30);
}

TEST(Triage, GroupsRefusalsOnlyIfTheirWordsAreTheSame) {
  const Failure refusal{Fault::refusal, 0, "run: no soft cap"};
  EXPECT_TRUE(is_same_complaint(refusal, refusal));
  EXPECT_FALSE(is_same_complaint(refusal, {Fault::refusal, 0, "run: no sinks"}));
  const Failure crash{Fault::crash, 0, "SIGSEGV"};
  EXPECT_FALSE(is_same_complaint(crash, crash)) << "different faults can crash in the same words";
}

}  // namespace
}  // namespace attnfuzz
