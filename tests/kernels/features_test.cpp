// Directed cases of FP8, descales, chunks, tree masks and MLA, judged by the oracle.
#include <climits>
#include <numeric>

#include "attention_fixtures.hpp"
#include "attnfuzz/kernels/mixed.hpp"
#include "fp8_codes.hpp"

namespace attnfuzz::kernels::testing {
namespace {

constexpr auto kE4m3 = kernels::Dtype::e4m3;
constexpr auto kE5m2 = kernels::Dtype::e5m2;
constexpr std::array kHalfTypes{attnfuzz::Dtype::fp16, attnfuzz::Dtype::bf16};

TEST_P(Attention, Chunks) {
  for (const Options& options : std::vector<Options>{
           {}, {.causal = true}, {.alignment = Alignment::top_left, .window_left = 9, .window_right = 2}}) {
    for (const int chunk : {1, 24, INT_MAX}) {
      EXPECT_TRUE(is_right(
          {.requests = {{70, 150}, {40, 5}}, .heads = {2, 1, 16, 16}, .options = options, .chunk = chunk}))
          << chunk;
    }
  }
}

TEST_P(Attention, NeverReadsChunksThatNoRowSees) {
  const Batch batch(back_end(), {.requests = {{3, 100}}, .page_size = 8, .chunk = 40});
  const std::vector<std::int32_t> freed(80 / 8, INT32_MAX);
  back_end().copy(const_cast<std::int32_t*>(batch.arguments.block_table.data), freed.data(),
                  freed.size() * 4);
  ASSERT_EQ(kernel()(batch.arguments).reason, "");
  EXPECT_TRUE(batch.is_right());
}

TEST_P(Attention, TreeMasks) {
  for (const Options& options :
       std::vector<Options>{{}, {.causal = true}, {.window_left = 70, .window_right = 3}}) {
    EXPECT_TRUE(is_right({.requests = {{66, 130}, {0, 3}, {2, 0}, {5, 9}},
                          .heads = {2, 1, 16, 16},
                          .options = options,
                          .num_splits = 2,
                          .tree = true}));
  }
}

TEST_P(Attention, Descales) {
  for (const int splits : {1, 3}) {
    for (const Options& options : std::vector<Options>{{}, {.softcap = 2, .sinks = {1, 2, 3, 4}}}) {
      EXPECT_TRUE(is_right({.requests = {{17, 70}, {2, 5}},
                            .heads = {4, 2, 16, 16},
                            .options = options,
                            .num_splits = splits,
                            .descales = true}));
    }
  }
}

TEST_P(Attention, Fp8Caches) {
  for (const attnfuzz::Dtype dtype : kHalfTypes) {
    for (const kernels::Dtype fp8 : {kE4m3, kE5m2}) {
      EXPECT_TRUE(is_right({.requests = {{19, 140}},
                            .heads = {2, 1, 128, 128},
                            .dtype = dtype,
                            .padding = 0,
                            .num_splits = 1,
                            .kv_fp8 = fp8}));
      EXPECT_TRUE(is_right({.requests = {{2, 70}, {1, 3}},
                            .heads = {4, 2, 80, 16},
                            .dtype = dtype,
                            .page_size = 16,
                            .padding = 16,
                            .kv_fp8 = fp8,
                            .descales = true}));
    }
  }
}

/// Each request has one key, whose V holds codes and so is its output.
TEST_P(Attention, EveryFp8CodeIsConvertedExactly) {
  for (const attnfuzz::Dtype dtype : kHalfTypes) {
    for (const kernels::Dtype fp8 : {kE4m3, kE5m2}) {
      const Batch batch(back_end(), {.requests = {{1, 1}, {1, 1}},
                                     .heads = {1, 1, 16, 128},
                                     .dtype = dtype,
                                     .padding = 0,
                                     .kv_fp8 = fp8});
      std::array<std::uint8_t, 256> codes{};
      std::iota(codes.begin(), codes.end(), 0);
      back_end().copy(const_cast<void*>(batch.arguments.v.data), codes.data(), codes.size());
      ASSERT_EQ(kernel()(batch.arguments).reason, "");
      const std::array outputs{batch.bits_of(0), batch.bits_of(1)};
      for (const int code : codes) {
        const auto got = std::bit_cast<float>(outputs[code / 128][code % 128]);
        const float value = fp8_value(fp8, code);
        // The key fills the step's spare slots too, where a weight of 0 makes NaN of an infinity.
        EXPECT_TRUE(std::isfinite(value) ? got == value : !std::isfinite(got)) << code << ": " << got;
      }
    }
  }
}

TEST_P(Attention, UnequalHeadSizes) {
  for (const attnfuzz::Dtype dtype : kHalfTypes) {
    for (const auto& [qk_size, v_size] : {std::pair{192, 128}, {136, 8}, {8, 72}, {256, 200}, {8, 256}}) {
      EXPECT_TRUE(is_right({.requests = {{19, 70}},
                            .heads = {2, 1, qk_size, v_size},
                            .dtype = dtype,
                            .options = {.causal = true}}))
          << qk_size;
    }
  }
}

TEST_P(Attention, AllFeaturesTogetherGiveTheSameBitsInAnyLayout) {
  for (const auto& [qk_size, kv_fp8] : {std::pair{128, std::optional(kE4m3)}, {192, std::nullopt}}) {
    Scenario scenario{
        .requests = {{9, 100}, {3, 2}},
        .heads = {4, 2, qk_size, 128},
        .options = {.window_left = 60, .softcap = 2, .temperature_len = 3, .sinks = {1, 2, 3, 4}},
        .alibi = true,
        .padding = 16,
        .num_splits = 3,
        .kv_fp8 = kv_fp8,
        .descales = true,
        .chunk = 48,
        .tree = true};
    EXPECT_TRUE(is_right(scenario));
    const auto packed = first_bits(scenario);
    scenario.page_size = 5;
    scenario.padding = 0;
    simt::cpu::settings().seed = qk_size;
    EXPECT_EQ(first_bits(scenario), packed);
  }
}

TEST_P(OneKernel, PlainAndDecodeTakeAbsorbedMla) {
  for (const Kernel kernel : {back_end().plain, back_end().decode}) {
    for (const attnfuzz::Dtype dtype : kHalfTypes) {
      const int splits = dtype == attnfuzz::Dtype::fp16 ? 1 : 3;
      simt::cpu::settings().seed = splits;
      EXPECT_TRUE(is_right(kernel, {.requests = {{2, 70}, {1, 0}, {1, 2}},
                                    .heads = {10, 1, 576, 512},
                                    .dtype = dtype,
                                    .options = {.causal = true},
                                    .page_size = 16,
                                    .num_splits = splits,
                                    .v_in_k = true}));
    }
    EXPECT_TRUE(is_right(kernel, {.requests = {{2, 70}}, .heads = {4, 2, 72, 264}}));
  }
}

/// On Hopper these calls have kernels of their own, whose buffers are reused only after several steps and
/// tiles.
TEST_P(OneKernel, DecodeTakesManyRowsForEachKvHead) {
  const int scale = on_cpu() ? 1 : 12;
  for (const Heads heads : {Heads{18, 1, 128, 128}, {4, 2, 256, 256}, {on_cpu() ? 17 : 70, 1, 576, 512}}) {
    for (const int page_size : {1, 32}) {
      EXPECT_TRUE(is_right(back_end().decode, {.requests = {{2, 75 * scale}, {0, 5}, {1, 3}},
                                               .heads = heads,
                                               .options = {.causal = true, .window_left = 67 * scale},
                                               .page_size = page_size,
                                               .num_splits = page_size == 1 ? 0 : 2,
                                               .v_in_k = heads.qk_size == 576}))
          << heads.qk_size << ", pages of " << page_size;
    }
  }
}

TEST_P(OneKernel, PlainTakesFp8AndGroupedColumnsOfK) {
  for (const auto dtype : {attnfuzz::Dtype::bf16, attnfuzz::Dtype::fp32}) {
    for (const auto& [q_fp8, kv_fp8] : {std::pair{kE4m3, kE5m2}, {kE5m2, kE4m3}}) {
      EXPECT_TRUE(is_right(back_end().plain, {.requests = {{3, 37}, {2, 5}},
                                              .heads = {4, 2, 24, 7},
                                              .dtype = dtype,
                                              .page_size = 3,
                                              .padding = 5,
                                              .column_stride = 3,
                                              .kv_fp8 = kv_fp8,
                                              .q_fp8 = q_fp8,
                                              .descales = true,
                                              .k_column_group = 8}));
    }
  }
}

TEST(MixedRuns, GetTheirOwnDescalesAndTreeMasks) {
  const Batch batch(cpu_back_end(), {.requests = {{1, 30}, {6, 20}, {1, 9}},
                                     .heads = {4, 2, 16, 16},
                                     .padding = 0,
                                     .kv_fp8 = kE4m3,
                                     .descales = true,
                                     .tree = true});
  const auto plan = plan_mixed(std::array{0, 1, 7, 8}, std::array{30, 20, 9});
  ASSERT_EQ(plan.value.runs.size(), 3);
  ASSERT_EQ(mixed(batch.arguments, plan.value).reason, "");
  EXPECT_TRUE(batch.is_right());
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
