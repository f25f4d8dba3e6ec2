// Directed cases for each backward kernel on each back end, compared with a reference in fp64.
#include <gmock/gmock.h>

#include <climits>
#include <cmath>

#include "../on_each_back_end.hpp"
#include "backward_batch.hpp"

namespace attnfuzz::kernels::testing {
namespace {

using attnfuzz::Dtype;

const Options kEveryOption{
    .causal = true, .window_left = 90, .softcap = 2, .temperature_len = 3, .sinks = {1, 2, 3, 4}};

TEST(BackwardReference, AgreesWithFiniteDifferences) {
  Reference reference(
      {.requests = {{4, 7}, {3, 2}}, .heads = {4, 2, 3, 2}, .options = kEveryOption, .alibi = true},
      {.dlse = true});
  reference.forward();
  reference.backward();
  constexpr double kStep = 1e-5;
  for (const auto& [input, gradient] : {std::pair{&reference.q, &reference.dq},
                                        {&reference.k, &reference.dk},
                                        {&reference.v, &reference.dv},
                                        {&reference.sinks, &reference.dsinks}}) {
    for (std::size_t i = 0; i < input->values.size(); ++i) {
      const double value = input->values[i];
      input->values[i] = value + kStep;
      const double above = reference.forward();
      input->values[i] = value - kStep;
      const double below = reference.forward();
      input->values[i] = value;
      ASSERT_NEAR(gradient->exact.values[i], (above - below) / (2 * kStep), 1e-7) << i;
    }
  }
}

class Backward : public OnEachBackEnd {
 protected:
  static bool is_plain() { return GetParam().ends_with("plain"); }

  static Status run(BackwardArguments arguments) {
    arguments.deterministic = GetParam().ends_with("deterministic");
    return (is_plain() ? back_end().plain_backward : back_end().backward)(arguments);
  }

  static ::testing::AssertionResult is_right(const BackwardBatch& batch) {
    const Status status = run(batch.arguments);
    return status.ok() ? batch.is_right() : ::testing::AssertionFailure() << status.reason;
  }

  static ::testing::AssertionResult is_right(const Scenario& scenario, Upstream upstream = {}) {
    return is_right(BackwardBatch(back_end(), scenario, upstream));
  }
};

INSTANTIATE_TEST_SUITE_P(, Backward,
                         ::testing::Values("cpu_plain", "cpu_atomic", "cpu_deterministic", "cuda_plain",
                                           "cuda_atomic", "cuda_deterministic"),
                         Backward::name);

TEST_P(Backward, TypesAndHeadSizes) {
  for (const Dtype dtype : {Dtype::fp16, Dtype::bf16}) {
    for (const auto& [qk_size, v_size] : {std::pair{8, 8}, {64, 24}, {40, 72}, {128, 128}}) {
      EXPECT_TRUE(is_right({.requests = {{9, 130}}, .heads = {2, 1, qk_size, v_size}, .dtype = dtype}))
          << qk_size << ", " << v_size;
    }
  }
}

TEST_P(Backward, SeveralTilesOfEachShape) {
  Scenario scenario{.requests = {{70, 150}}, .options = {.causal = true}};
  for (const int size : {64, 128}) {
    scenario.heads = {2, 1, size, size};
    EXPECT_TRUE(is_right(scenario)) << size;
  }
  simt::cpu::settings().shared_bytes_limit = 99 << 10;
  EXPECT_TRUE(is_right(scenario));
}

TEST_P(Backward, LargeHeads) {
  if (!on_cpu() && !gpu_is_hopper()) GTEST_SKIP() << "the GPU may have too little shared memory";
  EXPECT_TRUE(is_right({.requests = {{66, 70}}, .heads = {2, 1, 256, 256}, .options = {.causal = true}}));
  EXPECT_TRUE(is_right({.requests = {{5, 70}}, .heads = {2, 2, 192, 128}, .dtype = Dtype::fp16}));
}

TEST_P(Backward, RaggedCausalBatchInLongerTensors) {
  EXPECT_TRUE(is_right({.requests = {{0, 9}, {40, 135}, {3, 0}, {0, 0}, {1, 1}, {20, 7}},
                        .heads = {6, 2, 16, 16},
                        .options = {.causal = true},
                        .spare_tokens = 3,
                        .spare_keys = 5},
                       {.dlse = true, .first_token = 2}));
}

TEST_P(Backward, SkewedBatch) {
  Scenario scenario{
      .requests = std::vector<Lengths>(13, {1, 3}), .heads = {3, 1, 8, 8}, .options = {.causal = true}};
  scenario.requests[4] = {150, 40};
  scenario.requests[5] = {0, 2};
  scenario.requests[9] = {2, 400};
  EXPECT_TRUE(is_right(scenario));
  EXPECT_TRUE(is_right(scenario, {.first_token = 300}));
}

TEST_P(Backward, RequestsOfSeveralBands) {
  EXPECT_TRUE(is_right({.requests = {{1, 600}, {2, 513}, {1, 390}}, .heads = {3, 3, 8, 8}}));
}

TEST_P(Backward, NoRowsOrNoKeys) {
  const Options sinks{.sinks = {1, 2, 3, 4}};
  EXPECT_TRUE(is_right({.requests = {}, .options = sinks}));
  EXPECT_TRUE(is_right({.requests = {{0, 5}, {0, 0}}, .options = sinks}));
  EXPECT_TRUE(is_right({.requests = {{0, 5}}, .spare_tokens = 2}));
  EXPECT_TRUE(is_right({.requests = {{2, 0}}}, {.dlse = true}));
  EXPECT_TRUE(is_right({.requests = {{2, 0}}, .options = sinks}, {.dlse = true}));
}

TEST_P(Backward, WindowsAndChunks) {
  for (const Alignment alignment : {Alignment::bottom_right, Alignment::top_left}) {
    for (const auto& [left, right, chunk] :
         {std::tuple{0, 0, 0}, {70, -1, 0}, {-1, 3, 0}, {INT_MAX, INT_MAX, 0}, {-1, -1, 24}, {5, 9, 7}}) {
      EXPECT_TRUE(is_right({.requests = {{40, 170}, {20, 5}},
                            .heads = {2, 1, 8, 8},
                            .options = {.alignment = alignment, .window_left = left, .window_right = right},
                            .chunk = chunk}))
          << left << ", " << right << ", " << chunk;
    }
  }
}

TEST_P(Backward, MasksThatHideOneCornerOfAPatch) {
  // Of 32 rows by 32 keys, the first hides the last key from the first row, and the second does the reverse.
  for (const Options& options : {Options{.window_right = 30}, Options{.window_left = 30}})
    EXPECT_TRUE(is_right({.requests = {{32, 32}}, .heads = {1, 1, 8, 8}, .options = options}));
}

TEST_P(Backward, ScoreOptions) {
  for (const Options& options : std::vector<Options>{{.scale = 0},
                                                     {.causal = true, .scale = -0.5F},
                                                     {.softcap = 1.5F},
                                                     {.temperature_len = 2},
                                                     {.scale = 64, .softcap = 3},
                                                     {.sinks = {5, -3e38F, 3e38F, -INFINITY}}}) {
    EXPECT_TRUE(is_right(
        {.requests = {{17, 70}, {2, 0}}, .heads = {4, 2, 16, 16}, .dtype = Dtype::fp16, .options = options},
        {.dlse = true}));
  }
  EXPECT_TRUE(is_right({.requests = {{17, 70}}, .heads = {4, 2, 16, 16}, .alibi = true}));
}

TEST_P(Backward, AllOptionsTogether) {
  Scenario scenario{.requests = {{35, 150}, {9, 4}},
                    .heads = {4, 2, 24, 16},
                    .options = kEveryOption,
                    .alibi = true,
                    .chunk = 140};
  for (const Alignment alignment : {Alignment::bottom_right, Alignment::top_left}) {
    scenario.options.alignment = alignment;
    EXPECT_TRUE(is_right(scenario, {.dlse = true, .broadcast_dout = true}));
  }
}

TEST_P(Backward, ScoresFarFromZero) {
  for (const float scale : {-0.125F, 0.125F})
    EXPECT_TRUE(is_right({.requests = {{17, 70}}, .options = {.scale = scale}, .qk_mean = 30})) << scale;
}

TEST_P(Backward, WeightsStayFiniteWhereRoundingSwampsTheScores) {
  for (const float scale : {-1e9F, 1e9F}) {
    const BackwardBatch batch(back_end(),
                              {.requests = {{17, 70}}, .options = {.scale = scale}, .padding = 0});
    ASSERT_EQ(run(batch.arguments).reason, "");
    std::vector<std::uint16_t> dv(std::size_t{70} * 2 * 64);
    back_end().copy(dv.data(), batch.arguments.dv.data, dv.size() * 2);
    // A key has 34 rows, and no element of dO exceeds 2.
    for (const std::uint16_t bits : dv) ASSERT_LE(std::abs(bf16_to_float(bits)), 68);
  }
}

TEST_P(Backward, OffsetsPast32Bits) {
  BackwardBatch batch(back_end(), {.requests = {{1, 1}}, .options = {.sinks = {1, 2, 3, 4}}},
                      {.first_token = 3});
  const auto spread = [](auto& tensor) {
    constexpr std::int64_t kStride = INT_MAX - 7;
    const auto address =
        reinterpret_cast<std::intptr_t>(tensor.data) + 3 * (tensor.token_stride - kStride) * 2;
    tensor.data = std::bit_cast<void*>(address);
    tensor.token_stride = kStride;
  };
  BackwardArguments& args = batch.arguments;
  for (Input* tensor : {&args.forward.q, &args.forward.k, &args.forward.v, &args.dout}) spread(*tensor);
  for (Output* tensor : {&args.forward.out, &args.dq, &args.dk, &args.dv}) spread(*tensor);
  EXPECT_TRUE(is_right(batch));
}

TEST_P(Backward, KeysPastSequsedAreLeftAlone) {
  BackwardBatch batch(back_end(), {.requests = {{3, 20}}, .spare_keys = 4});
  const Buffer<std::int32_t> starts(back_end(), {0, 24});
  const Buffer<std::int32_t> used(back_end(), {20});
  batch.arguments.forward.cu_seqlens_k = starts.data();
  batch.arguments.forward.seqused_k = used.data();
  EXPECT_TRUE(is_right(batch));
}

TEST_P(Backward, GridsPastTheLimit) {
  simt::cpu::settings().grid_limit = {3, 1, 1};
  const int count = on_cpu() ? 7 : 66'000;
  EXPECT_TRUE(is_right({.requests = std::vector<Lengths>(count, {1, 2}), .heads = {1, 1, 8, 8}}));
  EXPECT_TRUE(is_right(
      {.requests = {{1, 2}}, .heads = {count, count, 8, 8}, .options = {.sinks = std::vector(count, 1.0F)}}));
}

TEST_P(Backward, ReplayedGraphStartsAfresh) {
  BackwardBatch batch(back_end(), {.requests = {{5, 130}}});
  const auto replay = back_end().capture([&](void* stream) {
    batch.arguments.forward.stream = stream;
    EXPECT_EQ(run(batch.arguments).reason, "");
  });
  replay();
  replay();
  EXPECT_TRUE(batch.is_right());
}

TEST_P(Backward, DeterministicBitsDoNotDependOnTheSchedule) {
  const int length = on_cpu() ? 40 : 400;
  BackwardBatch batch(back_end(), {.requests = {{length, 700}},
                                   .heads = {4, 1, 16, 16},
                                   .dtype = Dtype::fp16,
                                   .options = {.sinks = {1, 2, 3, 4}}});
  ASSERT_TRUE(is_right(batch));
  const std::vector<std::byte> first = batch.bits();
  for (int seed = 1; seed < (on_cpu() ? 4 : 50); ++seed) {
    simt::cpu::settings().seed = seed;
    ASSERT_TRUE(is_right(batch));
    ASSERT_TRUE(GetParam().ends_with("atomic") || batch.bits() == first) << seed;
  }
}

TEST_P(Backward, OnlyPlainTakesAnySizesAndStrides) {
  for (const Dtype dtype : {Dtype::fp16, Dtype::bf16, Dtype::fp32}) {
    for (const auto& [qk_size, v_size] : {std::pair{1, 512}, {576, 3}}) {
      BackwardBatch batch(back_end(), {.requests = {{5, 37}},
                                       .heads = {2, 1, qk_size, v_size},
                                       .dtype = dtype,
                                       .padding = 5,
                                       .column_stride = 3});
      EXPECT_TRUE(is_plain()
                      ? is_right(batch)
                      : ::testing::AssertionResult(run(batch.arguments).code == Status::Code::refused));
    }
  }
  if (!is_plain()) return;
  EXPECT_TRUE(is_right({.requests = {{35, 50}}, .dtype = Dtype::fp32, .options = kEveryOption, .alibi = true},
                       {.dlse = true}));
}

TEST_P(Backward, RefusalsNameTheArgumentAndWriteNothing) {
  const BackwardBatch batch(back_end(), {});
  const std::vector<std::byte> untouched = batch.bits();
  const auto expect_refusal = [&](const char* reason, const std::function<void(BackwardArguments&)>& spoil) {
    BackwardArguments arguments = batch.arguments;
    spoil(arguments);
    const Status status = run(arguments);
    EXPECT_EQ(status.code, Status::Code::refused) << reason;
    EXPECT_THAT(status.reason, ::testing::StartsWith(reason));
  };
  using A = BackwardArguments;
  expect_refusal("block_table is set", [](A& a) { a.forward.block_table.page_size = 16; });
  expect_refusal("tree_mask is set",
                 [](A& a) { a.forward.tree_mask.data = static_cast<std::uint8_t*>(a.dq.data); });
  expect_refusal("kv_dtype is set", [](A& a) { a.forward.kv_dtype = kernels::Dtype::e4m3; });
  expect_refusal("v_descale is set", [](A& a) { a.forward.v_descale.data = a.dsinks; });
  expect_refusal("dropout_p is not 0", [](A& a) { a.forward.dropout_p = 0.1F; });
  expect_refusal("total_k is -1", [](A& a) { a.total_k = -1; });
  expect_refusal("lse is null", [](A& a) { a.forward.lse.data = nullptr; });
  expect_refusal("dout is null", [](A& a) { a.dout.data = nullptr; });
  expect_refusal("dq is null", [](A& a) { a.dq.data = nullptr; });
  expect_refusal("dv is null", [](A& a) { a.dv.data = nullptr; });
  expect_refusal("workspace_bytes is", [](A& a) { --a.forward.workspace_bytes; });
  if (!is_plain()) {
    expect_refusal("qk_size is 264", [](A& a) { a.forward.qk_size = 264; });
    expect_refusal("dout has a column_stride", [](A& a) { a.dout.column_stride = 0; });
    expect_refusal("dk has a token_stride", [](A& a) { ++a.dk.token_stride; });
    simt::cpu::settings().shared_bytes_limit = 163 << 10;
    if (on_cpu()) expect_refusal("v_size is 136, outside 8 to 128", [](A& a) { a.forward.v_size = 136; });
  }
  EXPECT_EQ(batch.bits(), untouched);
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
