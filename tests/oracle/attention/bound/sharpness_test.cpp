// The bound is narrow enough to catch small faults in long rows, and says when it is not.
#include <gtest/gtest.h>

#include <iostream>

#include "tests/oracle/attention/flash_model.hpp"

namespace attnfuzz::oracle::test {
namespace {

constexpr std::int64_t kKeys = 16'384;
constexpr int kProbes = 32;

/// A causal row with normal scores. Probes watch the last keys, of which the very last is hidden.
Call long_probed_row(Dtype dtype, int seed) {
  Call call({1, 1, 64, kProbes}, dtype);
  call.semantics.options.causal = true;
  call.has_lse = false;
  Random random(seed);
  Request& request = call.add(2, kKeys);
  call.rows[0].end = 1;
  fill_normal(request, random);
  aim_probes(request, kKeys - kProbes);
  return call;
}

/// Eight probed keys that score `level` and up to 1.75 more, from two products.
Call extreme_row(double level) {
  Call call({1, 1, 64, 8}, Dtype::bf16);
  Request& request = call.add(1, 8);
  request.q.fill([](std::int64_t, int, int column) { return column == 0 ? 256 : column == 1 ? 2 : 0; });
  request.k.fill(
      [&](std::int64_t key, int, int column) { return column == 0 ? level / 32 : static_cast<double>(key); });
  aim_probes(request, 0);
  return call;
}

/// The widest bound of the first row's non-zero elements, as a share of the value.
double widest_share(const Call& call, const char* label) {
  const Answer answer = call.answers().at({});
  double widest = 0;
  for (const Element& element : answer.out) {
    EXPECT_TRUE(element.judged);
    if (element.value != 0) widest = std::max(widest, element.bound / element.value);
  }
  std::cout << label << ": bound over value " << widest << '\n';
  return widest;
}

TEST(Sharpness, ProbesCatchPlantedFaults) {
  for (int seed = 0; seed < 2; ++seed) {
    Call call = long_probed_row(Dtype::bf16, seed);
    for (const Fault fault : kEvery<Fault>) {
      FlashModel{.fault = fault}.run(call);
      EXPECT_EQ(call.verdict().mismatch.has_value(), fault != Fault::none)
          << name_of(fault) << ", seed " << seed;
    }
  }
}

TEST(Sharpness, ProbesReadWeightsClosely) {
  EXPECT_LT(widest_share(long_probed_row(Dtype::bf16, 0), "bf16"), 0.017);
  EXPECT_LT(widest_share(long_probed_row(Dtype::fp32, 0), "fp32"), 0.007);
  // Weights this small are subnormal in fp16.
  EXPECT_LT(widest_share(long_probed_row(Dtype::fp16, 0), "fp16"), 0.03);
}

TEST(Sharpness, AHiddenKeyMustShowAsZero) {
  for (const Dtype dtype : kEvery<Dtype>) {
    const Element hidden = long_probed_row(dtype, 0).answers().at({}).out.back();
    EXPECT_TRUE(hidden.judged);
    EXPECT_TRUE(hidden.admits(-0.0));
    EXPECT_FALSE(hidden.admits(smallest_step(dtype)));
  }
}

TEST(Sharpness, ExtremeScoresOfFewProductsAreJudged) {
  EXPECT_LT(widest_share(extreme_row(-60'000), "scores near -60,000"), 0.16);
  Call capped = extreme_row(5000);
  capped.semantics.options.softcap = 50;
  EXPECT_LT(widest_share(capped, "scores near 5,000 under a cap of 50"), 0.013);
}

TEST(Sharpness, AnElementThatZeroWouldPassIsNotJudgedButCanStillFail) {
  Call call({1, 1, 8, 1}, Dtype::bf16);
  call.has_lse = false;
  Request& request = call.add(1, 2);
  request.v.fill([](std::int64_t key, int, int) { return key == 0 ? 1 : -1; });
  EXPECT_EQ(call.verdict().tally.not_judged, 1);
  EXPECT_EQ(call.verdict().tally.wrong, 0);
  request.out.set(0, 0, 0, 0.01);
  EXPECT_EQ(call.verdict().tally.wrong, 1);
}

TEST(Sharpness, NothingIsJudgedWhereARightKernelCouldOverflow) {
  struct Inputs {
    Dtype dtype;
    double qk;
    double v;
  };
  for (const Inputs& inputs :
       {Inputs{Dtype::fp16, 0, 65'504}, {Dtype::bf16, 0, 1e37}, {Dtype::bf16, 1e20, 1}}) {
    Call call({1, 1, 8, 1}, inputs.dtype);
    call.has_lse = false;
    Request& request = call.add(1, 2);
    for (Tensor* tensor : {&request.q, &request.k})
      tensor->fill([&](std::int64_t, int, int) { return inputs.qk; });
    request.v.fill([&](std::int64_t, int, int) { return inputs.v; });
    request.out.set(0, 0, 0, NAN);
    const Tally tally = call.verdict().tally;
    EXPECT_EQ(tally.not_judged, 1);
    EXPECT_EQ(tally.judged + tally.wrong, 0);
  }
}

}  // namespace
}  // namespace attnfuzz::oracle::test
