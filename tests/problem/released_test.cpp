// The folder released/ holds files of the first release as they were. They must always open, so do not edit
// them.
#include <gtest/gtest.h>

#include <filesystem>

#include "problem/contract.hpp"
#include "problem/gate/gate_file.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {
namespace {

const std::filesystem::path kReleased = ATTNFUZZ_SOURCE_DIR "/tests/problem/released";

TEST(ReleasedFiles, TheGateFileAndItsContractsOpen) {
  const GateFile gate = parse_gate_file(read_file(kReleased / "attnfuzz.toml"));
  EXPECT_EQ(gate.seed, 2U);
  EXPECT_EQ(gate.cases, 400);
  EXPECT_TRUE(gate.strict);
  ASSERT_EQ(gate.subjects.size(), 8U);
  for (const GateSubject& subject : gate.subjects) {
    SCOPED_TRACE(subject.name);
    const Contract contract = parse_contract(read_file(kReleased / subject.contract));
    EXPECT_TRUE(contract->unstated.empty());
    EXPECT_STREQ(contract.operation().case_key, subject.name == "planner" ? "split"
                                                : subject.name == "merge" ? "merge"
                                                                          : "calls");
    EXPECT_TRUE(parse_contract(contract_text(contract)) == contract);
  }
}

TEST(ReleasedFiles, TheCasesOpenAndSurviveBeingSaved) {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(kReleased / "cases")) {
    const Case c = load_case(file.path());
    EXPECT_FALSE(c.empty()) << file.path();
    EXPECT_TRUE(parse_case(case_text(c)) == c) << file.path();
    ++count;
  }
  EXPECT_EQ(count, 12);
}

}  // namespace
}  // namespace attnfuzz
