// What the harness leaves to a GPU: large inputs, and the verdict on large calls.
#include "harness/attention/judging.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "harness/attention/cuda_values.hpp"
#include "harness/device/device.hpp"
#include "oracle/attention/evaluate.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

bool has_a_gpu() {
  try {
    return open_cuda() != nullptr;
  } catch (const Error&) {
    return false;
  }
}

Call call_of_lengths(int q_len, int kv_len) {
  Call call;
  call.dtype = Dtype::bf16;
  call.heads = {4, 2, 64, 64};
  call.requests = {{.q_len = q_len, .kv_len = kv_len}};
  return call;
}

TEST(DeviceValues, AreTheBitsThatTheHostMakes) {
  if (!has_a_gpu()) GTEST_SKIP() << "there is no GPU";
  const Generator insisting = [](const Call& call, Tensor tensor, std::span<const RowId> tokens) {
    std::optional<DenseTensor> made = generate_on_gpu(call, tensor, tokens);
    EXPECT_TRUE(made);
    return made;
  };
  std::size_t n = 0;
  for (const ScorePattern scores : every<ScorePattern>()) {
    for (const Dtype dtype : kWideDtypes.members()) {
      // The first is large enough to stay on the GPU.
      Call call = call_of_lengths(n == 0 ? 70'000 : 4200, 4000);
      call.requests.push_back({.sequence = 7, .q_len = 3, .kv_len = 4400});
      call.dtype = dtype;
      call.broadcast_kv = n % 4 == 1;
      call.values = {.seed = 5,
                     .scores = scores,
                     .score_gain = n % 2 == 0 ? 1.7F : 3e4F,
                     .needle = 9,
                     .v = every<ValuePattern>().at(n % every<ValuePattern>().size()),
                     .v_gain = n % 2 == 0 ? 1e-39F : 1e-5F,
                     .probes = {3, 4100}};
      const LogicalInputs host = make_inputs(call);
      const LogicalInputs device = make_inputs(call, insisting);
      for (const auto tensor : {&LogicalInputs::q, &LogicalInputs::k, &LogicalInputs::v})
        EXPECT_TRUE(std::ranges::equal((host.*tensor).bytes(), (device.*tensor).bytes())) << n;
      ++n;
    }
  }
}

TEST(DeviceValues, AreAskedForLargeTensorsAndMayBeDeclined) {
  static std::vector<Tensor> asked;
  const Call call = call_of_lengths(4096, 10);
  const LogicalInputs inputs = make_inputs(call, [](const Call&, Tensor tensor, std::span<const RowId>) {
    asked.push_back(tensor);
    return std::optional<DenseTensor>();
  });
  EXPECT_EQ(asked, std::vector{Tensor::q});
  EXPECT_TRUE(std::ranges::equal(inputs.q.bytes(), make_inputs(call).q.bytes()));
}

TEST(OracleChoice, TheGpuPaysForMuchWorkThatReusesItsKeys) {
  const auto pays = [](int q_len, int kv_len, int kv_heads, int window) {
    const oracle::RequestInputs request{q_len, kv_len};
    const oracle::RowRange rows{0, 0, q_len};
    return oracle::pays_on_gpu(
        {{{8, kv_heads, 64, 64}, {.causal = true, .window_left = window}}, {&request, 1}, {&rows, 1}},
        0x1p26);
  };
  EXPECT_TRUE(pays(512, 512, 8, -1));
  EXPECT_FALSE(pays(256, 256, 8, -1));
  EXPECT_FALSE(pays(512, 512, 8, 16));
  EXPECT_TRUE(pays(1, 1 << 17, 1, -1));
  EXPECT_FALSE(pays(1, 1 << 17, 8, -1));
}

TEST(OracleChoice, AGpuJudgesEveryRowOfACallThatTheCpuSamples) {
  Call call = call_of_lengths(2048, 2048);
  call.options = {.causal = true, .window_left = 200};
  const LogicalInputs inputs = make_inputs(call);
  LogicalOutputs outputs{{call.dtype, 2048, 4, 64}};
  const Semantics semantics{.heads = call.heads, .options = call.options, .out_dtype = call.dtype};
  const oracle::RowRange all{0, 0, 2048};
  oracle::evaluate({semantics, views_of(call, inputs), {&all, 1}}, {},
                   [&](std::span<const oracle::RowAnswer> answers) {
                     for (const oracle::RowAnswer& answer : answers) {
                       std::byte* row = outputs.out.row(answer.id.row, answer.id.head);
                       for (std::size_t c = 0; c < answer.out.size(); ++c)
                         store(call.dtype, static_cast<float>(answer.out[c].value), row + 2 * c);
                     }
                   });
  // Without a GPU, the offer falls back on the CPU.
  const Judgement offered = judge_call(call, semantics, inputs, outputs, {}, true);
  EXPECT_FALSE(offered.verdict.mismatch);
  EXPECT_GT(offered.verdict.tally.judged, 100'000);
  EXPECT_EQ(offered.sample.complete, has_a_gpu());
  EXPECT_FALSE(judge_call(call, semantics, inputs, outputs, {oracle::Precision::cpu}, true).sample.complete);
  store(call.dtype, 50, outputs.out.row(2047, 1));
  EXPECT_EQ(judge_call(call, semantics, inputs, outputs, {}, true).verdict.mismatch.value().row, 2047);
}

TEST(OracleChoice, TheSearchForACauseGetsTheWrongRowOnce) {
  const auto with = [](std::int64_t request, std::int64_t row) {
    std::vector<std::int64_t> flat;
    const Verdict verdict{.mismatch = Mismatch{.request = request, .row = row}};
    for (const oracle::RowRange& range : rows_to_explain({{{0, 2, 4}, {1, 5, 6}}}, verdict))
      flat.insert(flat.end(), {range.request, range.begin, range.end});
    return flat;
  };
  using Flat = std::vector<std::int64_t>;
  EXPECT_EQ(with(0, 3), (Flat{0, 2, 4, 1, 5, 6}));
  EXPECT_EQ(with(0, 1), (Flat{0, 1, 2, 0, 2, 4, 1, 5, 6}));
  EXPECT_EQ(with(0, 5), (Flat{0, 2, 4, 0, 5, 6, 1, 5, 6}));
  EXPECT_EQ(with(1, 6), (Flat{0, 2, 4, 1, 5, 6, 1, 6, 7}));
}

}  // namespace
}  // namespace attnfuzz
