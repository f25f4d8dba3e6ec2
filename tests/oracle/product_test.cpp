#include "oracle/product.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "tests/oracle/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

// Small integers multiply and add exactly in any order.
TEST(Product, EveryInstructionSetOfThisProcessorGivesThePlainSums) {
  constexpr std::int64_t kRows = 23;
  constexpr std::int64_t kDepth = 131;
  constexpr std::int64_t kColumns = 17 * kPanel;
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

TEST(Product, ExponentialsAreWithinTwoUlp) {
  Random random(1);
  std::vector<double> x{0, -500, -501, -kInfinity, NAN};
  for (int n = 0; n < 20'000; ++n) x.push_back(-500 * std::pow(random.uniform(), 4));
  for (const Simd simd : {Simd::baseline, widest_simd()}) {
    std::vector<double> powers(x.size());
    exponentiate(x.data(), 0, powers, simd);
    EXPECT_TRUE(powers[0] == 1 && powers[1] > 0 && powers[2] == 0 && powers[3] == 0 && std::isnan(powers[4]));
    for (std::size_t n = 5; n < x.size(); ++n) {
      const long double exact = std::exp(static_cast<long double>(x[n]));
      ASSERT_LE(std::abs(powers[n] - exact), 2 * (std::nextafter(powers[n], 2.0) - powers[n])) << x[n];
    }
  }
}

}  // namespace
}  // namespace attnfuzz::oracle::test
