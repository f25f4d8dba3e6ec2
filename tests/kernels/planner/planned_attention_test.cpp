// Attention over a batch as the planner takes it apart, judged by the oracle as attention over the whole.
#include <numeric>
#include <random>

#include "attnfuzz/kernels/planner.hpp"
#include "oracle/attention/judge.hpp"
#include "tests/kernels/batch.hpp"
#include "tests/kernels/on_each_back_end.hpp"

namespace attnfuzz::kernels::testing {
namespace {

using Numbers = std::vector<std::int32_t>;
using std::int64_t;

/// Of bf16.
template <class Void>
Tensor<Void> from_token(Tensor<Void> tensor, int64_t token) {
  using Element = std::conditional_t<std::is_const_v<Void>, const std::uint16_t, std::uint16_t>;
  tensor.data = static_cast<Element*>(tensor.data) + token * tensor.token_stride;
  return tensor;
}

Arguments from_token(Arguments args, int64_t token) {
  args.q = from_token(args.q, token);
  args.out = from_token(args.out, token);
  args.lse.data += token * args.lse.token_stride;
  return args;
}

Numbers starts_of(const Numbers& lengths) {
  Numbers starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  return starts;
}

class Planned : public OnEachBackEnd {
 protected:
  /// Every option here depends on positions.
  static Scenario scenario_of(const Numbers& q_lens, const Numbers& kv_lens) {
    Scenario scenario{.requests = {},
                      .heads = {2, 1, 16, 16},
                      .options = {.causal = true, .window_left = 30, .temperature_len = 8},
                      .alibi = true,
                      .page_size = 4};
    for (std::size_t i = 0; i < q_lens.size(); ++i) scenario.requests.push_back({q_lens[i], kv_lens[i]});
    return scenario;
  }

  static void attend(Kernel kernel, const Arguments& whole, const MicroBatch& part) {
    const Buffer<std::int32_t> starts(back_end(), starts_of(part.q_lens));
    const Buffer<std::int32_t> kv_lens(back_end(), part.kv_lens);
    Arguments args = from_token(whole, part.tokens.begin);
    args.batch = part.requests.end - part.requests.begin;
    args.total_q = part.tokens.end - part.tokens.begin;
    args.cu_seqlens_q = starts.data();
    args.seqused_k = kv_lens.data();
    args.block_table.data += part.requests.begin * args.block_table.request_stride;
    args.alibi_slopes.data += part.requests.begin * args.alibi_slopes.request_stride;
    EXPECT_EQ(kernel(args).reason, "");
    // Reading waits for the kernel, which needs these buffers.
    EXPECT_EQ(kv_lens.read(), part.kv_lens);
  }

  template <class T>
  static void copy(T* target, const T* source, int64_t count) {
    if (count > 0) back_end().copy(target, source, count * sizeof(T));
  }

  template <class Void>
  static void copy_rows(Output target, Tensor<Void> source, int rows) {
    copy(static_cast<std::uint16_t*>(target.data), static_cast<const std::uint16_t*>(source.data),
         rows * source.token_stride);
  }

  template <class T>
  static Buffer<T> filled(int64_t size, T value = {}) {
    return {back_end(), std::vector<T>(size, value)};
  }
};
INSTANTIATE_TEST_SUITE_P(, Planned, ::testing::Values("cpu", "cuda"), Planned::name);

TEST_P(Planned, MicroBatchesCutAnywhere) {
  const Numbers q_lens = {1, 0, 6, 3, 0, 2};
  const Numbers kv_lens = {40, 0, 6, 37, 5, 21};
  for (int cut = 0; cut <= 12; ++cut) {
    const Batch batch(back_end(), scenario_of(q_lens, kv_lens));
    const auto parts = cut_batch(q_lens, kv_lens, Numbers{cut, std::min(cut + 2, 12)}).value;
    for (const MicroBatch& part : parts)
      attend(cut % 2 == 0 ? back_end().prefill : back_end().decode, batch.arguments, part);
    EXPECT_TRUE(batch.is_right()) << cut;
  }
}

TEST_P(Planned, ATailCutThatKeepsItsKeysIsSeen) {
  const Batch batch(back_end(), scenario_of({6}, {20}));
  auto parts = cut_batch(Numbers{6}, Numbers{20}, Numbers{5}).value;
  parts.at(0).kv_lens = {20};
  for (const MicroBatch& part : parts) attend(back_end().prefill, batch.arguments, part);
  EXPECT_FALSE(batch.is_right());
}

TEST_P(Planned, ReorderedAndSplit) {
  const Numbers q_lens = {7, 2, 9, 2, 1, 0};
  const Numbers computed = {0, 50, 20, 11, 33, 0};
  const Numbers kv_lens = {7, 52, 29, 13, 34, 0};
  const Schedule schedule{q_lens, computed, computed};
  const SplitRules rules{.threshold = 2, .uniform = true};
  const int boundary = plan_batch(schedule, rules, true).value.split.decodes.tokens;
  const BatchPlan plan = plan_batch(schedule, rules, true, Numbers{boundary}).value;
  ASSERT_TRUE(plan.moved);
  ASSERT_EQ(plan.split.decodes, (Part{2, 4}));

  const Batch batch(back_end(), scenario_of(q_lens, kv_lens));
  const Arguments& whole = batch.arguments;
  const int64_t width = whole.block_table.request_stride;
  const int64_t heads = whole.q_heads;
  const auto q = filled<std::uint16_t>(whole.total_q * whole.q.token_stride);
  const auto out = filled<std::uint16_t>(whole.total_q * whole.out.token_stride, 0xffff);
  const auto lse = filled<float>(heads * whole.lse.head_stride);
  const auto table = filled<std::int32_t>(whole.batch * width);
  const auto slopes = filled<float>(whole.batch * heads);
  Arguments moved = whole;
  moved.q.data = q.data();
  moved.out.data = out.data();
  moved.lse.data = lse.data();
  moved.block_table.data = table.data();
  moved.alibi_slopes.data = slopes.data();

  const Numbers starts = starts_of(q_lens);
  for (int slot = 0, token = 0; slot < whole.batch; token += q_lens[plan.order[slot++]]) {
    const int request = plan.order[slot];
    copy_rows({q.data() + token * whole.q.token_stride}, from_token(whole.q, starts[request]),
              q_lens[request]);
    copy(table.data() + slot * width, whole.block_table.data + request * width, width);
    copy(slopes.data() + slot * heads, whole.alibi_slopes.data + request * heads, heads);
  }
  attend(back_end().decode, moved, plan.micro_batches.at(0));
  attend(back_end().prefill, moved, plan.micro_batches.at(1));
  for (int slot = 0, token = 0; slot < whole.batch; token += q_lens[plan.order[slot++]]) {
    const int request = plan.order[slot];
    copy_rows(from_token(whole.out, starts[request]), from_token(moved.out, token), q_lens[request]);
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t row = head * whole.lse.head_stride;
      copy(whole.lse.data + row + starts[request], lse.data() + row + token, q_lens[request]);
    }
  }
  EXPECT_TRUE(batch.is_right());
}

/// Each index of the q_len axis is a batch of single decodes.
TEST_P(Planned, ReshapedDraftsAreSingleDecodes) {
  const Numbers q_lens = {3, 3, 3};
  const Batch batch(back_end(), scenario_of(q_lens, {40, 3, 18}));
  const auto request_stride = [&](int64_t token_stride) {
    return add_query_axis({9, token_stride}, q_lens).value.request_stride;
  };
  for (int draft = 0; draft < 3; ++draft) {
    Arguments step = from_token(batch.arguments, draft);
    step.q.token_stride = request_stride(step.q.token_stride);
    step.out.token_stride = request_stride(step.out.token_stride);
    step.lse.token_stride = request_stride(step.lse.token_stride);
    attend(back_end().decode, step, {{0, 3}, {0, 3}, {1, 1, 1}, {38 + draft, 1 + draft, 16 + draft}});
  }
  EXPECT_TRUE(batch.is_right());
}

/// In fp32, since parts rounded to 16 bits would need a wider bound than the whole.
TEST_P(Planned, SharedPrefixAndMerge) {
  constexpr int kSize = 16;
  constexpr int kPage = 4;
  constexpr int kPrefix = 2 * kPage;
  constexpr int kTokens = 6;
  const Numbers q_lens = {1, 3, 2};
  const Numbers rests = {7, 3, 5};
  const Numbers table = {6, 1, 3, 0, 6, 1, 5, -1, 6, 1, 2, 4};
  std::minstd_rand random(1);
  const auto values = [&](int64_t rows) {
    std::vector<float> result(rows * kSize);
    for (float& value : result) value = static_cast<float>(random() % 4001) / 1000 - 2;
    return result;
  };
  const std::vector<float> q = values(kTokens), k = values(int64_t{7} * kPage),
                           v = values(int64_t{7} * kPage);
  const Buffer<float> device_q(back_end(), q), device_k(back_end(), k), device_v(back_end(), v);
  const Buffer<std::int32_t> pages(back_end(), table);
  const auto results = filled<float>(int64_t{3} * kTokens * kSize);
  const auto lses = filled<float>(int64_t{3} * kTokens);
  const auto out_of = [&](int64_t part) { return Output{results.data() + part * kTokens * kSize, kSize}; };
  const auto lse_of = [&](int64_t part) { return Lse<float>{lses.data() + part * kTokens}; };

  Arguments args{kernels::Dtype::fp32, 0, 1, 1, kSize, kSize, {device_q.data(), kSize}};
  args.k = {device_k.data(), kSize, 0, 1, int64_t{kPage} * kSize};
  args.v = {device_v.data(), kSize, 0, 1, int64_t{kPage} * kSize};
  args.total_q = args.max_seqlen_q = kTokens;
  args.max_seqlen_k = kPrefix;
  args.softmax_scale = 0.25F;
  const auto attend_part = [&](int64_t part, const Numbers& rows, const Numbers& keys) {
    const Buffer<std::int32_t> starts(back_end(), starts_of(rows)), kv_lens(back_end(), keys);
    args.batch = static_cast<int>(rows.size());
    args.cu_seqlens_q = starts.data();
    args.seqused_k = kv_lens.data();
    args.block_table = {pages.data() + 2 * part, 4, 1, kPage};
    args.causal = part == 1;
    args.out = out_of(part);
    args.lse = lse_of(part);
    EXPECT_EQ(back_end().plain(args).reason, "");
    EXPECT_EQ(kv_lens.read(), keys);
    return Partial{{args.out.data, kSize}, {args.lse.data}};
  };
  const Partial prefix = attend_part(0, {kTokens}, {kPrefix});
  const Partial rest = attend_part(1, q_lens, rests);
  ASSERT_EQ(back_end()
                .merge({kernels::Dtype::fp32, kernels::Dtype::fp32, kTokens, 1, kSize, prefix, rest,
                        out_of(2), lse_of(2)})
                .reason,
            "");

  const std::vector<float> out = results.read(), lse = lses.read();
  const auto view = [](const std::vector<float>& data, int64_t row, int64_t columns) {
    return TensorView{reinterpret_cast<const std::byte*>(&data[row * columns]), attnfuzz::Dtype::fp32,
                      columns};
  };
  for (int b = 0, token = 0; b < 3; token += q_lens[b++]) {
    std::vector<float> own_k, own_v;
    for (int key = 0; key < kPrefix + rests[b]; ++key) {
      const int first = (table[4 * b + key / kPage] * kPage + key % kPage) * kSize;
      own_k.insert(own_k.end(), k.begin() + first, k.begin() + first + kSize);
      own_v.insert(own_v.end(), v.begin() + first, v.begin() + first + kSize);
    }
    const oracle::RequestInputs inputs[] = {
        {q_lens[b], kPrefix + rests[b], view(q, token, kSize), view(own_k, 0, kSize), view(own_v, 0, kSize)}};
    const oracle::RequestOutputs outputs[] = {
        {view(out, 2 * kTokens + token, kSize), view(lse, 2 * kTokens + token, 1)}};
    const oracle::RowRange rows[] = {{0, 0, q_lens[b]}};
    const Semantics semantics{{1, 1, kSize, kSize}, {.causal = true}, {}, {}, attnfuzz::Dtype::fp32};
    const Verdict verdict = oracle::judge({semantics, inputs, rows}, outputs);
    EXPECT_FALSE(verdict.mismatch) << b;
    EXPECT_GE(verdict.tally.judged, q_lens[b] * kSize);
  }
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
