// Too little evidence gives no verdict.
#include "problem/result/result.hpp"

#include <gmock/gmock.h>

namespace attnfuzz {
namespace {

using ::testing::HasSubstr;

TEST(Evidence, OnlyTheOutputCounts) {
  SubjectResult result{.passed = 1, .tally = {.judged = 8, .not_judged = 512, .lse_judged = 8}};
  EXPECT_EQ(trouble_of(result), "nothing was judged");
  ++result.tally.judged;
  result.passed = 9;
  result.unjudged = 1;
  EXPECT_EQ(status_of(result), Status::pass) << "one huge case does not outweigh the others";
  result.unjudged = 4;
  EXPECT_THAT(trouble_of(result), HasSubstr("not judged in 4 of 13 cases"));
}

TEST(Evidence, LossesOfDifferentKindsAddUp) {
  SubjectResult result{.passed = 4, .too_large = 2, .outside = 2, .tally = {.judged = 100}};
  EXPECT_EQ(status_of(result), Status::pass);
  result.unjudged = 1;
  EXPECT_THAT(trouble_of(result), HasSubstr("most cases gave no evidence"));
  result.meant_for_others = 2;
  EXPECT_EQ(status_of(result), Status::pass);
}

}  // namespace
}  // namespace attnfuzz
