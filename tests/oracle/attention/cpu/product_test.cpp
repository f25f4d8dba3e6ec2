#include "oracle/attention/cpu/product.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "tests/oracle/attention/call.hpp"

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

/// The largest share by which a size exceeds the true one, which none may be below.
double excess_of_sizes(double left_size, double right_size, Simd simd) {
  constexpr std::int64_t kRows = 23;
  constexpr std::int64_t kDepth = 131;
  constexpr std::int64_t kColumns = 19 * kPanel;
  Random random(1);
  std::vector<double> left(kRows * kDepth);
  std::vector<float> right(kDepth * kColumns);
  for (double& number : left) number = random.below(3) * left_size * (1 + random.uniform());
  for (float& number : right)
    number = static_cast<float>((random.below(3) - 1) * right_size * (1 + random.uniform()));
  std::vector<double> result(2 * kRows * kColumns, NAN);
  multiply({{left.data(), left.data(), kDepth},
            {right.data(), kPanel, kColumns, is_tame(right)},
            {&result[kRows * kColumns], result.data(), kColumns},
            kRows,
            kDepth,
            kColumns},
           simd);
  double most = 0;
  for (std::int64_t at = 0; at < kRows * kColumns; ++at) {
    double size = 0;
    for (std::int64_t k = 0; k < kDepth; ++k)
      size += left[at / kColumns * kDepth + k] * std::abs(right[k * kColumns + at % kColumns]);
    if (!(result[at] >= size * (1 - 1e-13))) return kInfinity;
    most = std::max(most, result[at] / size - 1);
  }
  return most;
}

TEST(Product, SizesInFp32AreRoundedUpAndNeverLeaveItsRange) {
  for (const Simd simd : {Simd::baseline, Simd::avx2, Simd::avx512}) {
    if (simd > widest_simd()) break;
    for (const auto& [left, right] : {std::pair{1.0, 1.0}, {0x1p-80, 0x1p-40}, {0x1p58, 0x1p39}}) {
      const double excess = excess_of_sizes(left, right, simd);
      EXPECT_TRUE(excess > 1e-6 && excess < kNarrowExcess) << excess << " at " << left;
    }
    for (const auto& [left, right] :
         {std::pair{0x1p-160, 1.0}, {0x1p-70, 0x1p-90}, {0x1p100, 0x1p39}, {0x1p50, 0x1p90}})
      EXPECT_LT(excess_of_sizes(left, right, simd), 1e-13) << left;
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
