// The GPU oracle against the other two: its kernels on the CPU back end, and on a GPU if there is one.
#include <gtest/gtest.h>

#include "oracle/attention/gpu/oracle.hpp"
#include "oracle/attention/gpu/plan.hpp"
#include "support/error.hpp"
#include "tests/oracle/attention/any_call.hpp"
#include "tests/oracle/attention/gpu/emulated_gpu.hpp"
#include "tests/oracle/attention/hostile.hpp"

namespace attnfuzz::oracle::test {
namespace {

class GpuOracle : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    try {
      machine_ = GetParam() == "cuda" ? &gpu::cuda_machine() : &emulated_gpu();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  static int calls(int emulated) { return trials(GetParam() == "cuda" ? 20 * emulated : emulated); }

  Answers answers(const Call& call, std::int64_t round_bytes = 1 << 28) const {
    return answers_on({*machine_, round_bytes}, {call.semantics, call.inputs(), call.rows});
  }
  Verdict verdict(const Call& call, std::int64_t round_bytes = 1 << 28) const {
    return judge_on({*machine_, round_bytes}, {call.semantics, call.inputs(), call.rows}, call.outputs());
  }

  gpu::Machine* machine_ = nullptr;
};

Call uneven_batch() {
  Call call({6, 2, 16, 12}, Dtype::bf16);
  call.semantics.options.causal = true;
  Random random(1);
  for (const auto& [q_len, kv_len] : {std::pair{3, 2}, {0, 5}, {2, 0}, {13, 140}})
    fill_normal(call.add(q_len, kv_len), random);
  call.answer_rightly();
  return call;
}

TEST_P(GpuOracle, MatchesMultiprecisionInValuesAndBounds) {
  std::int64_t judged = 0;
  for_any_call(calls(60), CallSize::small,
               [&](Call& call) { judged += assert_agree(answers(call), call.answers({Precision::exact})); });
  EXPECT_GT(judged, 2'000);
}

TEST_P(GpuOracle, MatchesTheCpuOverSeveralTilesAndRounds) {
  std::int64_t judged = 0;
  int tried = 0;
  for_any_call(calls(30), CallSize::tiled, [&](Call& call) {
    judged += assert_agree(call.answers(), answers(call, ++tried % 2 == 0 ? 1 << 28 : 1 << 19), kMostExcess,
                           kMostExcess);
  });
  EXPECT_GT(judged, 10'000);
}

TEST_P(GpuOracle, MagnitudesInTf32NeverNarrowABound) {
  std::int64_t judged = 0;
  for_any_call(calls(24), CallSize::long_rows, [&](Call& call) {
    judged += assert_agree(answers(call), call.answers({Precision::exact}), kMostExcess);
  });
  EXPECT_GT(judged, 100);
}

/// Each column of V shows one key, whose weight lies between 1 and e^-390.
TEST_P(GpuOracle, KeepsBoundsAtTheEndsOfTheRangeOfTf32AndBeyond) {
  for (const double size : {0x1p-100, 0x1p-41, 0x1p-40, 1.0, 0x1p24, 0x1p25, 0x1p100}) {
    Call call({1, 1, 2, 16}, Dtype::bf16);
    call.semantics.options.scale = 1;
    Request& request = call.add(1, 390);
    request.q.fill([&](std::int64_t, int, int c) { return c == 0 ? 1 : size; });
    request.k.fill(
        [&](std::int64_t key, int, int c) { return c == 0 ? -static_cast<double>(key) : 1 / size; });
    request.v.fill([&](std::int64_t key, int, int c) { return key == std::int64_t{27} * c ? size : 0; });
    EXPECT_GT(assert_agree(answers(call), call.answers({Precision::exact}), kMostExcess), 0) << size;
  }
}

TEST_P(GpuOracle, JoinsTheSegmentsOfALongRow) {
  Call call({2, 1, 8, 8}, Dtype::fp16);
  call.semantics.options = {.causal = true, .window_left = 2200, .sinks = {1, 9}};
  Random random(3);
  fill_normal(call.add(2, 2500), random);
  EXPECT_GT(assert_agree(answers(call), call.answers({Precision::exact}), kMostExcess), 8);
}

TEST_P(GpuOracle, WhatIsNotFiniteSpoilsOnlyTheRowsThatSeeIt) {
  for (const double poison : {kInfinity, -kInfinity, double{NAN}}) {
    for (const auto tensor : {&Request::q, &Request::k, &Request::v}) {
      Call call({1, 1, 4, 4}, Dtype::bf16);
      call.semantics.options = {.causal = true, .window_left = 1};
      Random random(4);
      Request& request = call.add(6, 6);
      fill_normal(request, random);
      (request.*tensor).set(2, 0, 1, poison);
      const Answers found = answers(call);
      EXPECT_GT(assert_agree(found, call.answers()), 10);
      EXPECT_EQ(found.at({0, 2, 0}).out[0].bound, kInfinity);
    }
  }
}

TEST_P(GpuOracle, GivesTheVerdictOfTheCpuInAnyRounds) {
  Call call = uneven_batch();
  EXPECT_FALSE(verdict(call).mismatch);
  call.requests[3].out.set(12, 0, 0, NAN);
  call.requests[3].lse.set(11, 4, 0, 99);
  call.requests[3].out.set(11, 4, 7, 9);
  const Verdict cpu = call.verdict();
  for (const std::int64_t round_bytes : {1, 1 << 28}) {
    const Verdict found = verdict(call, round_bytes);
    EXPECT_EQ(std::tie(found.tally.judged, found.tally.not_judged, found.tally.wrong),
              std::tuple(cpu.tally.judged, cpu.tally.not_judged, 3));
    EXPECT_NEAR(found.tally.worst_ratio, cpu.tally.worst_ratio, 1e-6);
    const Mismatch first = found.mismatch.value();
    EXPECT_EQ(std::tie(first.output, first.request, first.row, first.head, first.column, first.exact),
              std::tuple(Output::out, 3, 11, 4, 7, cpu.mismatch.value().exact));
  }
}

INSTANTIATE_TEST_SUITE_P(On, GpuOracle, testing::Values("cpu", "cuda"),
                         [](const auto& parameter) { return parameter.param; });

/// Turns some outputs into NaN on their way to the device, so that the GPU oracle sees faults that are not
/// there.
class Garbling final : public gpu::Machine {
 public:
  Garbling(const std::byte* first, std::size_t bytes) : first_(first), bytes_(bytes) {}

  gpu::Memory allocate(std::size_t bytes) override { return emulated_gpu().allocate(bytes); }
  void upload(void* target, const void* source, std::size_t bytes) override {
    emulated_gpu().upload(target, source, bytes);
    if (source == first_) std::fill_n(static_cast<std::byte*>(target), bytes_, std::byte{0xff});
  }
  void download(void* target, const void* source, std::size_t bytes) override {
    emulated_gpu().download(target, source, bytes);
  }
  void run(gpu::Kernel kernel, std::int64_t blocks, const gpu::Round& round) override {
    emulated_gpu().run(kernel, blocks, round);
  }

 private:
  const std::byte* first_;
  std::size_t bytes_;
};

TEST(GpuVerdict, MultiprecisionHasTheLastWord) {
  Call call({2, 1, 4, 4}, Dtype::bf16);
  Random random(5);
  fill_normal(call.add(10, 3), random);
  call.answer_rightly();
  const auto with_garbled = [&](std::size_t rows) {
    Garbling machine(call.requests[0].out.view().data, rows * 8);
    return judge_on({machine}, {call.semantics, call.inputs(), call.rows}, call.outputs());
  };
  const Verdict verdict = with_garbled(3);
  EXPECT_FALSE(verdict.mismatch);
  EXPECT_EQ(verdict.tally.judged, call.verdict().tally.judged);
  EXPECT_THROW(with_garbled(20), Error);
  call.requests[0].out.set(7, 1, 2, 50);
  EXPECT_EQ(with_garbled(3).mismatch.value().row, 7);
}

TEST(GpuPlan, APrefillOf131072TokensTakesEveryRowOnceWellWithinTwoGibibytes) {
  constexpr std::int64_t kTokens = 131'072;
  const RequestInputs request{kTokens, kTokens};
  const RowRange rows{0, 0, kTokens};
  const Semantics semantics{.heads = {32, 8, 128, 128}, .options = {.causal = true}};
  const gpu::Plan plan =
      gpu::plan_for({semantics, {&request, 1}, {&rows, 1}}, gpu::Oracle{emulated_gpu()}.round_bytes);
  std::int64_t planned = 0;
  for (const gpu::RowBlock& block : plan.blocks) planned += block.rows;
  EXPECT_EQ(planned, kTokens * 32);
  EXPECT_LT(gpu::scratch_bytes(semantics.heads, plan.most) * gpu::kQueues, 5 << 28);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
