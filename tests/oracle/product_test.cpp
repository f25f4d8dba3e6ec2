#include "oracle/product.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "tests/oracle/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

// Small integers multiply and add exactly in any order.
TEST(Product, EveryInstructionSetOfThisProcessorGivesThePlainSums) {
  constexpr std::int64_t kRows = 7;
  constexpr std::int64_t kDepth = 131;
  constexpr std::int64_t kColumns = 3 * kPanel;
  Random random(1);
  std::vector<double> left(2 * kRows * kDepth);
  std::vector<float> right(kDepth * kColumns);
  for (double& number : left) number = random.below(201) - 100;
  for (float& number : right) number = static_cast<float>(random.below(201) - 100);

  std::vector<double> expected(2 * kRows * kColumns);
  for (std::int64_t r = 0; r < 2 * kRows; ++r) {
    for (std::int64_t at = 0; at < kDepth * kColumns; ++at) {
      const double factor = r < kRows ? right[at] : std::abs(right[at]);
      expected[r * kColumns + at % kColumns] += left[r * kDepth + at / kColumns] * factor;
    }
  }
  for (const Simd simd : {Simd::baseline, Simd::avx2, Simd::avx512}) {
    if (simd > widest_simd()) break;
    std::vector<double> result(expected.size(), NAN);
    multiply({{left.data(), &left[kRows * kDepth], kDepth},
              {right.data(), kPanel, kColumns},
              {result.data(), &result[kRows * kColumns], kColumns},
              kRows,
              kDepth,
              kColumns},
             simd);
    EXPECT_EQ(result, expected) << static_cast<int>(simd);
  }
}

}  // namespace
}  // namespace attnfuzz::oracle::test
