// The merge's oracle, against values worked out by hand, multiprecision and models of correct kernels.
#include <gtest/gtest.h>

#include <iostream>
#include <random>

#include "oracle/merge/row.hpp"
#include "tests/faulty/merge_models.hpp"

namespace attnfuzz {
namespace {

TEST(MergeOracle, GivesWhatCanBeWorkedOutByHand) {
  for (const oracle::Precision precision : {oracle::Precision::fp64, oracle::Precision::exact}) {
    const auto answer = [&](const oracle::PartRow& a, const oracle::PartRow& b,
                            Conventions conventions = {}) {
      return oracle::merge_answer(a, b, conventions, Dtype::fp32, precision);
    };
    const auto in_base_2 = answer({3, {10}}, {1, {5}}, {LseBase::two});
    EXPECT_NEAR(in_base_2.out[0].value, 9, 1e-14);
    EXPECT_NEAR(in_base_2.lse.value, std::log2(10.0), 1e-14);
    EXPECT_NEAR(answer({0, {4}}, {std::log(3.0), {8}}).out[0].value, 7, 1e-14);
    const auto one = answer({INFINITY, {NAN}}, {-5, {2}});
    EXPECT_EQ(one.out[0].value, 2);
    EXPECT_FALSE(one.out[0].admits(2.0001));
    EXPECT_EQ(one.lse.value, -5);
    const auto none = answer({INFINITY, {NAN}}, {-INFINITY, {7}});
    EXPECT_TRUE(none.out[0].admits(0) && none.lse.admits(-INFINITY));
    EXPECT_FALSE(none.out[0].admits(1e-40) || none.lse.admits(INFINITY));
    EXPECT_FALSE(answer({NAN, {1}}, {0, {1}}).out[0].judged);
  }
}

/// Rows of one column, at every scale and distance.
class HostileParts {
 public:
  std::array<oracle::PartRow, 2> next(Dtype dtype) {
    const float top = pick(4) == 0 ? 0 : scaled(-3, 24);
    const float lower =
        pick(8) == 0 ? -INFINITY : top - (pick(8) == 0 ? 0 : std::abs(scaled(-8, pick(8) == 0 ? 100 : 8)));
    const int size = pick(4) != 0 ? 0 : dtype == Dtype::fp16 ? pick(36) - 22 : pick(250) - 135;
    const float a = round_to(dtype, scaled(size, size + 1));
    const float b = pick(4) == 0 ? -a : pick(3) == 0 ? 0 : round_to(dtype, scaled(size - 12, size + 1));
    std::array parts{oracle::PartRow{top, {a}}, oracle::PartRow{lower, {b}}};
    if (pick(2) == 0) std::swap(parts[0].values, parts[1].values);
    if (pick(2) == 0) std::swap(parts[0], parts[1]);
    return parts;
  }
  int pick(int count) { return static_cast<int>((random_() >> 4U) % count); }

 private:
  float scaled(int low, int high) {
    const auto digits = static_cast<float>(pick(1 << 25) - (1 << 24));
    return std::ldexp(digits, low + pick(high - low) - 24);
  }

  std::mt19937 random_{1};
};

TEST(MergeOracle, AgreesWithMultiprecision) {
  HostileParts hostile;
  for (int i = 0; i < 300; ++i) {
    const auto [a, b] = hostile.next(Dtype::fp32);
    const Conventions conventions{i % 2 == 0 ? LseBase::e : LseBase::two};
    const auto fast = oracle::merge_answer(a, b, conventions, Dtype::fp32);
    const auto exact = oracle::merge_answer(a, b, conventions, Dtype::fp32, oracle::Precision::exact);
    EXPECT_LE(fast.out[0].error(exact.out[0].value), 0x1p-27 * exact.out[0].bound);
    EXPECT_LE(fast.lse.error(exact.lse.value), 0x1p-27 * exact.lse.bound);
  }
}

TEST(MergeOracle, PassesEveryRightModel) {
  const char* trials = std::getenv("ATTNFUZZ_TRIALS");
  const int rows = trials != nullptr ? std::stoi(trials) : 8000;
  HostileParts hostile;
  for (const Dtype dtype : kWideDtypes.members()) {
    Tally of_out;
    Tally of_lse;
    for (int i = 0; i < rows; ++i) {
      faulty::MergeModel model;
      model.form = static_cast<faulty::MergeForm>(hostile.pick(4));
      model.base_2 = hostile.pick(2) == 0;
      model.noise = hostile.pick(4) == 0 ? 0 : hostile.pick(1 << 27);
      const auto [a, b] = hostile.next(hostile.pick(3) == 0 && dtype != Dtype::fp16 ? Dtype::fp32 : dtype);
      const auto answer = oracle::merge_answer(a, b, {model.base_2 ? LseBase::two : LseBase::e}, dtype);
      const float lse = model.weigh(a.lse, b.lse);
      const float out = round_to(dtype, model.value(a.values[0], b.values[0]));
      ASSERT_TRUE(count_in(of_out, answer.out[0], out) && count_in(of_lse, answer.lse, lse))
          << "form " << static_cast<int>(model.form) << ", LSEs " << a.lse << " and " << b.lse << ", values "
          << a.values[0] << " and " << b.values[0] << ": got " << out << " and " << lse;
    }
    EXPECT_GT(of_out.judged, rows / 2);
    EXPECT_GT(of_lse.judged, rows / 2);
    std::cout << name_of(dtype) << ": the output reaches " << of_out.worst_ratio << " of its bound, the LSE "
              << of_lse.worst_ratio << '\n';
  }
}

}  // namespace
}  // namespace attnfuzz
