// Directed cases for each kernel on each back end, judged by the oracle.
#include <climits>
#include <cmath>

#include "attention_fixtures.hpp"

namespace attnfuzz::kernels::testing {
namespace {

using attnfuzz::Dtype;

INSTANTIATE_TEST_SUITE_P(, Attention,
                         ::testing::Values("cpu_plain", "cpu_prefill", "cpu_decode", "cuda_plain",
                                           "cuda_prefill", "cuda_hopper", "cuda_decode"),
                         Attention::name);

TEST_P(Attention, TypesAndHeadSizes) {
  for (const Dtype dtype : {Dtype::fp16, Dtype::bf16}) {
    for (const int size : {8, 64, 72, 128}) {
      EXPECT_TRUE(is_right({.requests = {{9, 130}}, .heads = {2, 1, size, size}, .dtype = dtype})) << size;
    }
  }
}

TEST_P(Attention, RaggedCausalBatch) {
  EXPECT_TRUE(is_right({.requests = {{0, 9}, {70, 135}, {3, 0}, {0, 0}, {1, 1}, {20, 7}},
                        .options = {.causal = true},
                        .spare_tokens = 3}));
}

TEST_P(Attention, WholeTilesWithoutAMask) {
  EXPECT_TRUE(is_right({.requests = {{64, 128}}, .heads = {2, 1, 128, 128}}));
}

TEST_P(Attention, SkewedBatch) {
  Scenario scenario{
      .requests = std::vector<Lengths>(13, {1, 3}), .heads = {3, 1, 16, 16}, .options = {.causal = true}};
  scenario.requests[4] = {150, 40};
  scenario.requests[5] = {0, 2};
  EXPECT_TRUE(is_right(scenario));
}

TEST_P(Attention, NothingToDo) {
  EXPECT_TRUE(is_right({.requests = {}}));
  EXPECT_TRUE(is_right({.requests = {{0, 5}, {0, 0}}, .page_size = 4}));
  EXPECT_TRUE(is_right({.requests = {{0, 5}}, .spare_tokens = 2, .num_splits = 2}));
  EXPECT_TRUE(is_right({.requests = {{2, 0}}, .page_size = 4}));
}

TEST_P(Attention, GroupsOfAnySize) {
  for (const int group : {1, 3, 5, 12, 20}) {
    EXPECT_TRUE(is_right(
        {.requests = {{3, 40}}, .heads = {2 * group, 2, 32, 32}, .options = {.causal = true}, .alibi = true}))
        << group;
  }
}

TEST_P(Attention, AnyNumberOfKvHeads) {
  for (const int heads : {3, 6, 8}) {
    EXPECT_TRUE(is_right({.requests = {{2, 70}, {0, 3}, {1, 9}}, .heads = {heads, heads, 128, 128}}))
        << heads;
  }
}

TEST_P(Attention, PagesOfAnySize) {
  for (const int page_size : {1, 16, 24, 192}) {
    EXPECT_TRUE(is_right({.requests = {{2, 17}, {1, 200}}, .page_size = page_size})) << page_size;
  }
}

TEST_P(Attention, OffsetsPast32BitsAndStridesOfZero) {
  for (const int size : {64, 128, 72})
    EXPECT_TRUE(is_right({.heads = {4, 2, size, size}, .page_size = 16, .first_page = 3'000'000})) << size;
  EXPECT_TRUE(is_right({.broadcast_k = true}));
}

TEST_P(Attention, NanInTheInputsShowsInTheOutput) {
  const auto bits = first_bits({.qk_mean = NAN, .num_splits = 2});
  for (const std::uint32_t element : bits) ASSERT_TRUE(std::isnan(std::bit_cast<float>(element)));
}

TEST_P(Attention, Windows) {
  for (const Alignment alignment : {Alignment::bottom_right, Alignment::top_left}) {
    for (const auto& [left, right] : {std::pair{0, 0}, {70, -1}, {-1, 3}, {INT_MAX, INT_MAX}}) {
      EXPECT_TRUE(is_right({.requests = {{40, 100}, {12, 5}},
                            .heads = {2, 1, 16, 16},
                            .options = {.alignment = alignment, .window_left = left, .window_right = right}}))
          << left << ", " << right;
    }
  }
}

TEST_P(Attention, ScoreOptions) {
  for (const Options& options : std::vector<Options>{{.scale = 0},
                                                     {.causal = true, .scale = -0.5F},
                                                     {.softcap = 1.5F},
                                                     {.temperature_len = 2},
                                                     {.scale = 64, .softcap = 3},
                                                     {.sinks = {5, -3e38F, 3e38F, 0}}}) {
    EXPECT_TRUE(is_right({.requests = {{17, 70}, {2, 0}}, .dtype = Dtype::fp16, .options = options}));
  }
}

TEST_P(Attention, AllOptionsTogether) {
  for (const Alignment alignment : {Alignment::bottom_right, Alignment::top_left}) {
    EXPECT_TRUE(is_right({.requests = {{35, 150}, {9, 4}},
                          .options = {.causal = true,
                                      .alignment = alignment,
                                      .window_left = 90,
                                      .softcap = 2,
                                      .temperature_len = 3,
                                      .sinks = {1, 2, 3, 4}},
                          .alibi = true,
                          .page_size = 5,
                          .num_splits = 3}));
  }
}

TEST_P(Attention, ScoresFarFromZero) {
  for (const float scale : {-0.125F, 0.125F})
    EXPECT_TRUE(is_right({.options = {.scale = scale}, .qk_mean = 30}));
}

TEST_P(Attention, NeverReadsKeysThatNoRowSees) {
  const Batch batch(back_end(),
                    {.requests = {{3, 100}}, .options = {.causal = true, .window_left = 20}, .page_size = 8});
  const std::vector<std::int32_t> freed((100 - 3 - 20) / 8, INT32_MAX);
  back_end().copy(const_cast<std::int32_t*>(batch.arguments.block_table.data), freed.data(),
                  freed.size() * 4);
  ASSERT_EQ(kernel()(batch.arguments).reason, "");
  EXPECT_TRUE(batch.is_right());
}

TEST_P(Attention, BitsDoNotDependOnLayoutOrWarpOrder) {
  Scenario scenario{.requests = {{20, 140}, {1, 30}}, .options = {.causal = true}};
  const auto packed = first_bits(scenario);
  for (const int variant : {1, 2, 3}) {
    scenario.page_size = 7 * variant;
    scenario.page_order = variant;
    scenario.padding = 8 * (variant - 1);
    simt::cpu::settings().seed = variant;
    EXPECT_EQ(first_bits(scenario), packed);
  }
}

TEST_P(Attention, BatchInvariance) {
  for (const auto& [kv_len, splits] : {std::pair{129, 0}, {1100, 0}, {100, 20}, {24'000, 2048}}) {
    Scenario scenario{
        .requests = {{2, kv_len}}, .heads = {2, 1, 16, 16}, .num_splits = splits, .batch_invariant = true};
    EXPECT_TRUE(is_right(scenario));
    const auto alone = first_bits(scenario);
    scenario.requests.push_back({20, 50});
    scenario.spare_keys = 9000;
    EXPECT_EQ(first_bits(scenario), alone) << kv_len;
  }
}

TEST_P(Attention, ReplayedGraphSeesNewLengths) {
  Batch batch(
      back_end(),
      {.requests = {{2, 130}, {3, 300}}, .options = {.causal = true}, .alibi = true, .page_size = 256});
  const auto replay = back_end().capture([&](void* stream) {
    batch.arguments.stream = stream;
    EXPECT_EQ(kernel()(batch.arguments).reason, "");
  });
  for (const std::vector<int>& kv_lens : {std::vector{65, 129}, {0, 1}, {130, 300}}) {
    batch.shorten_keys(kv_lens);
    replay();
    EXPECT_TRUE(batch.is_right());
  }
}

TEST_P(Attention, GridsPastTheLimit) {
  simt::cpu::settings().grid_limit = {3, 1, 1};
  const int count = on_cpu() ? 7 : 66'000;
  EXPECT_TRUE(
      is_right({.requests = std::vector<Lengths>(count, {1, 2}), .heads = {1, 1, 8, 8}, .num_splits = 2}));
  EXPECT_TRUE(is_right({.requests = {{1, 2}}, .heads = {count, count, 8, 8}}));
}

INSTANTIATE_TEST_SUITE_P(, OneKernel, ::testing::Values("cpu", "cuda"), OneKernel::name);

TEST_P(OneKernel, PlainTakesAnySizesAndStridesInLittleSharedMemory) {
  simt::cpu::settings().shared_bytes_limit = 28'672;
  for (const Dtype dtype : {Dtype::fp16, Dtype::bf16, Dtype::fp32}) {
    for (const auto& [qk_size, v_size] : {std::pair{1, 256}, {256, 3}, {192, 128}}) {
      EXPECT_TRUE(is_right(back_end().plain, {.requests = {{3, 37}},
                                              .heads = {2, 1, qk_size, v_size},
                                              .dtype = dtype,
                                              .page_size = 3,
                                              .padding = 5,
                                              .column_stride = 3}));
    }
  }
}

TEST_P(OneKernel, DecodeTakesAnyNumberOfSplits) {
  for (const int splits : {1, 2, 7, 40, INT_MAX}) {
    EXPECT_TRUE(is_right(back_end().decode, {.requests = {{2, 140}, {1, 3}, {1, 0}},
                                             .heads = {2, 1, 72, 72},
                                             .options = {.causal = true, .sinks = {2, -1}},
                                             .num_splits = splits}))
        << splits;
  }
}

TEST_P(OneKernel, DecodeCutsALongRequest) {
  EXPECT_TRUE(is_right(
      back_end().decode,
      {.requests = {{1, on_cpu() ? 2'000 : 70'000}, {1, 5}}, .heads = {2, 1, 16, 16}, .page_size = 16}));
}

TEST_P(OneKernel, MergeJoinsAPrefixAndTheRest) {
  for (const int prefix : {0, 23, 70}) {
    const Batch whole(back_end(), {.requests = {{5, 70}}, .heads = {2, 1, 16, 200}, .dtype = Dtype::fp32});
    const Arguments& all = whole.arguments;
    const auto attend = [&](int begin, int end, const Buffer<float>& out, const Buffer<float>& lse) {
      const Buffer<std::int32_t> keys(back_end(), {begin, end});
      Arguments part = all;
      part.cu_seqlens_k = keys.data();
      part.out = {out.data(), 400, 200};
      part.lse = {lse.data(), 5};
      EXPECT_EQ(back_end().plain(part).reason, "");
      return Partial{{out.data(), 400, 200}, {lse.data(), 5}};
    };
    const auto buffer = [](int size) { return Buffer<float>(back_end(), std::vector<float>(size)); };
    const Buffer<float> buffers[] = {buffer(2000), buffer(10), buffer(2000), buffer(10)};
    const Partial a = attend(0, prefix, buffers[0], buffers[1]);
    const Partial b = attend(prefix, 70, buffers[2], buffers[3]);
    ASSERT_EQ(back_end().merge({all.dtype, all.dtype, 5, 2, 200, a, b, all.out, all.lse}).reason, "");
    EXPECT_TRUE(whole.is_right()) << prefix;
  }
}

TEST_P(OneKernel, MergeIgnoresEmptyPartsOfEitherSign) {
  const Buffer<float> a(back_end(), {NAN, NAN, 3});
  const Buffer<float> a_lse(back_end(), {-INFINITY, INFINITY, -2e38F});
  const Buffer<float> b(back_end(), {NAN, 2, NAN});
  const Buffer<float> b_lse(back_end(), {INFINITY, 7, -INFINITY});
  const Buffer<std::uint16_t> out(back_end(), {1, 1, 1});
  const Buffer<float> lse(back_end(), {1, 1, 1});
  const MergeArguments arguments{kernels::Dtype::bf16,
                                 kernels::Dtype::fp32,
                                 3,
                                 1,
                                 1,
                                 {{a.data(), 1}, {a_lse.data()}},
                                 {{b.data(), 1}, {b_lse.data()}},
                                 {out.data(), 1},
                                 {lse.data()}};
  ASSERT_EQ(back_end().merge(arguments).reason, "");
  EXPECT_EQ(out.read(), (std::vector<std::uint16_t>{0, float_to_bf16(2), float_to_bf16(3)}));
  EXPECT_EQ(lse.read(), (std::vector<float>{-INFINITY, 7, -2e38F}));
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
