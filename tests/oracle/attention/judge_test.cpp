#include <gtest/gtest.h>

#include <cmath>
#include <stdexcept>

#include "oracle/attention/evaluate.hpp"
#include "oracle/parallel.hpp"
#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {
namespace {

/// Right answers for a causal batch whose first row sees no key.
Call answered_batch() {
  Call call({4, 2, 16, 12}, Dtype::bf16);
  call.semantics.options.causal = true;
  Random random(1);
  for (const auto& [q_len, kv_len] : {std::pair{3, 2}, {0, 5}, {20, 33}})
    fill_normal(call.add(q_len, kv_len), random);
  call.answer_rightly();
  return call;
}

TEST(Judge, CountsEveryWantedElementOnce) {
  Call call = answered_batch();
  for (const Precision precision : kEvery<Precision>) {
    const Verdict verdict = call.verdict({precision});
    EXPECT_FALSE(verdict.mismatch);
    EXPECT_EQ(verdict.tally.judged + verdict.tally.not_judged, 23 * 4 * 13);
  }
  call.has_lse = false;
  call.rows = {{2, 1, 2}, {2, 5, 5}, {2, 17, 19}};
  call.requests[2].out.set(2, 0, 0, NAN);
  const Tally tally = call.verdict().tally;
  EXPECT_EQ(tally.judged + tally.not_judged, 3 * 4 * 12);
  EXPECT_EQ(tally.wrong, 0);
  call.rows.clear();
  EXPECT_EQ(call.verdict().tally.judged, 0);
}

TEST(Judge, NanAndInfinityFail) {
  for (const float poison : {NAN, INFINITY, -INFINITY}) {
    Call call = answered_batch();
    call.requests[0].out.set(0, 0, 0, poison);
    call.requests[2].out.set(4, 1, 7, poison);
    call.requests[2].lse.set(9, 3, 0, poison);
    for (const Precision precision : kEvery<Precision>) EXPECT_EQ(call.verdict({precision}).tally.wrong, 3);
  }
}

TEST(Judge, ARowWithoutKeysNeedsExactlyItsOwnLse) {
  Call call = answered_batch();
  for (const float wrong : {NAN, INFINITY, 0.0F, -3e38F}) {
    call.requests[0].lse.set(0, 0, 0, wrong);
    EXPECT_EQ(call.verdict().tally.wrong, 1) << wrong;
  }
}

TEST(Judge, ReportsTheFirstMismatchWithMultiprecisionFigures) {
  Call call = answered_batch();
  Request& request = call.requests[2];
  request.out.set(8, 0, 0, 9);
  request.lse.set(7, 3, 0, 99);
  request.out.set(7, 3, 11, 9);
  request.out.set(7, 3, 5, 8);
  const Verdict verdict = call.verdict();
  EXPECT_EQ(verdict.tally.wrong, 4);
  ASSERT_TRUE(verdict.mismatch);
  const Mismatch& first = *verdict.mismatch;
  EXPECT_EQ(std::tie(first.output, first.request, first.row, first.head, first.column, first.got),
            std::tuple(Output::out, 2, 7, 3, 5, 8));
  const Element exact = call.answers({Precision::exact}).at({2, 7, 3}).out[5];
  EXPECT_EQ(first.exact, exact.value);
  EXPECT_EQ(first.bound, exact.bound);
}

TEST(Judge, TheBoundIsTheEdge) {
  Call call = answered_batch();
  Request& request = call.requests[2];
  request.out = Tensor(Dtype::fp32, 20, 4, 12);
  call.answer_rightly();
  const Element element = call.answers().at({2, 3, 1}).out[2];
  request.out.set(3, 1, 2, element.value - 0.999 * element.bound);
  EXPECT_FALSE(call.verdict().mismatch);
  EXPECT_NEAR(call.verdict().tally.worst_ratio, 0.999, 1e-4);
  request.out.set(3, 1, 2, element.value - 1.001 * element.bound);
  EXPECT_TRUE(call.verdict().mismatch);
}

TEST(Judge, ThreadCountChangesNothing) {
  Call call({4, 2, 32, 32}, Dtype::fp16);
  call.semantics.options.causal = true;
  Random random(2);
  // Enough work for threads to share the first request, and to deal out the others.
  fill_normal(call.add(200, 400), random);
  for (int i = 0; i < 8; ++i) fill_normal(call.add(10, 300), random);
  const Answers alone = call.answers();
  const Verdict verdict = call.verdict();
  const auto same = [](const Element& a, const Element& b) {
    return a.value == b.value && a.bound == b.bound;
  };
  for (const int threads : {2, 4}) {
    const Answers together = call.answers({.threads = threads});
    ASSERT_EQ(together.size(), alone.size());
    for (const auto& [id, answer] : together) {
      ASSERT_TRUE(same(answer.lse, alone.at(id).lse));
      ASSERT_TRUE(std::equal(answer.out.begin(), answer.out.end(), alone.at(id).out.begin(), same));
    }
    const Verdict other = call.verdict({.threads = threads});
    EXPECT_EQ(other.tally.wrong, verdict.tally.wrong);
    EXPECT_EQ(other.tally.worst_ratio, verdict.tally.worst_ratio);
    EXPECT_EQ(other.mismatch.value().exact, verdict.mismatch.value().exact);
  }
}

TEST(Evaluate, FollowsEveryStride) {
  // Two keys, stored column by column, and the same in both heads.
  const std::array<float, 4> v{1, 3, 10, 30};
  const float zero = 0;
  const TensorView zeros{reinterpret_cast<const std::byte*>(&zero), Dtype::fp32, 0, 0, 0};
  const RequestInputs request{
      1, 2, zeros, zeros, {reinterpret_cast<const std::byte*>(v.data()), Dtype::fp32, 1, 0, 2}};
  const RowRange row{0, 0, 1};
  for (const Precision precision : kEvery<Precision>) {
    std::vector<double> values;
    for (const auto& [id, answer] :
         answers_to({{.heads = {2, 2, 4, 2}}, {&request, 1}, {&row, 1}}, {precision})) {
      for (const Element& element : answer.out) values.push_back(element.value);
    }
    EXPECT_EQ(values, (std::vector<double>{2, 20, 2, 20}));
  }
}

TEST(Evaluate, AnExceptionOnAnyThreadReachesTheCaller) {
  const auto task = [](int /*worker*/, std::int64_t index) {
    if (index == 50) throw std::runtime_error("stop");
  };
  EXPECT_THROW(parallel_for(100, 3, task), std::runtime_error);
}

TEST(Judge, FlashAttention2ShiftsItsLseOnlyWithoutALeftWindow) {
  const auto passes = [](bool causal, int left, int right, bool shifted) {
    Call call({1, 1, 8, 8}, Dtype::bf16);
    call.semantics.options = {.causal = true, .window_left = left};
    call.semantics.conventions.alibi_shift = shifted ? AlibiShift::position : AlibiShift::none;
    Random random(1);
    for (const int keys : {6, 9}) {
      Request& request = call.add(3, keys);
      fill_normal(request, random);
      request.slopes = {0.5F};
    }
    call.answer_rightly();
    call.semantics.options = {.causal = causal, .window_left = left, .window_right = right};
    call.semantics.conventions.alibi_shift = AlibiShift::position_without_window;
    EXPECT_EQ(call.verdict().tally.wrong, call.verdict({Precision::exact}).tally.wrong);
    return !call.verdict().mismatch;
  };
  for (const bool shifted : {false, true}) {
    EXPECT_EQ(passes(true, -1, -1, shifted), shifted);
    EXPECT_EQ(passes(false, -1, 0, shifted), shifted);
    EXPECT_EQ(passes(true, 8, -1, shifted), !shifted);
    // The kernel drops this window or keeps it, depending on the size of its cache.
    EXPECT_TRUE(passes(true, 9, -1, shifted));
  }
}

}  // namespace
}  // namespace attnfuzz::oracle::test
