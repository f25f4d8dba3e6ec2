// What the host does with arguments before any kernel runs. Both builds share that code.
#include <gmock/gmock.h>

#include <cmath>

#include "batch.hpp"
#include "on_each_back_end.hpp"

namespace attnfuzz::kernels::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

struct Mistake {
  const char* reason;
  void (*make)(Arguments&);
};

void expect_refusals(Kernel kernel, const std::vector<Mistake>& mistakes,
                     std::optional<kernels::Dtype> kv_fp8 = {}) {
  const Batch batch(cpu_back_end(), {.page_size = 16, .padding = 16, .num_splits = 2, .kv_fp8 = kv_fp8});
  const auto untouched = batch.bits_of(0);
  for (const Mistake& mistake : mistakes) {
    Arguments arguments = batch.arguments;
    mistake.make(arguments);
    const Status status = kernel(arguments);
    EXPECT_EQ(status.code, Status::Code::refused) << mistake.reason;
    EXPECT_THAT(status.reason, StartsWith(mistake.reason));
  }
  EXPECT_EQ(batch.bits_of(0), untouched);
}

TEST(Refusals, OfEveryKernel) {
  const std::vector<Mistake> mistakes = {
      {"dtype is not fp16", [](Arguments& a) { a.dtype = kernels::Dtype::e4m3; }},
      {"k_descale is not aligned",
       [](Arguments& a) {
         a.k_descale.data = reinterpret_cast<const float*>(static_cast<const char*>(a.k.data) + 2);
       }},
      {"batch is -1", [](Arguments& a) { a.batch = -1; }},
      {"kv_heads is 0", [](Arguments& a) { a.kv_heads = 0; }},
      {"q_heads is not a multiple", [](Arguments& a) { a.kv_heads = 3; }},
      {"qk_size is 577", [](Arguments& a) { a.qk_size = 577; }},
      {"v_size is 513", [](Arguments& a) { a.v_size = 513; }},
      {"chunk is -1", [](Arguments& a) { a.chunk = -1; }},
      {"k_column_group is -1", [](Arguments& a) { a.k_column_group = -1; }},
      {"max_seqlen_k is 2147483647", [](Arguments& a) { a.max_seqlen_k = INT32_MAX; }},
      {"max_seqlen_q * q_heads", [](Arguments& a) { a.max_seqlen_q = a.total_q = INT32_MAX; }},
      {"num_splits is -1", [](Arguments& a) { a.num_splits = -1; }},
      {"dropout_p", [](Arguments& a) { a.dropout_p = 0.1F; }},
      {"return_attn_probs", [](Arguments& a) { a.return_attn_probs = true; }},
      {"temperature_len", [](Arguments& a) { a.temperature_len = 1; }},
      {"softmax_scale is not finite", [](Arguments& a) { a.softmax_scale = NAN; }},
      {"softcap is negative", [](Arguments& a) { a.softcap = -1; }},
      {"softmax_scale / softcap", [](Arguments& a) { a.softcap = 1e-44F; }},
      {"v is null", [](Arguments& a) { a.v.data = nullptr; }},
      {"cu_seqlens_k is null", [](Arguments& a) { a.seqused_k = nullptr; }},
      {"block_table is null", [](Arguments& a) { a.block_table.data = nullptr; }},
      {"out is not aligned to 2", [](Arguments& a) { a.out.data = static_cast<char*>(a.out.data) + 1; }},
  };
  for (const Kernel kernel : {plain, prefill, decode}) expect_refusals(kernel, mistakes);
}

TEST(Refusals, OfTensorCoreKernels) {
  const std::vector<Mistake> mistakes = {
      {"dtype is fp32", [](Arguments& a) { a.dtype = kernels::Dtype::fp32; }},
      {"q_dtype differs", [](Arguments& a) { a.q_dtype = kernels::Dtype::e4m3; }},
      {"kv_dtype is neither", [](Arguments& a) { a.kv_dtype = kernels::Dtype::fp16; }},
      {"k_column_group is not 0", [](Arguments& a) { a.k_column_group = 8; }},
      {"qk_size is not a multiple of 8", [](Arguments& a) { a.qk_size = a.v_size = 60; }},
      {"v_size is not a multiple of 8", [](Arguments& a) { a.v_size = 60; }},
      {"q has a column_stride", [](Arguments& a) { a.q.column_stride = 2; }},
      {"q has a token_stride", [](Arguments& a) { a.q.token_stride += 4; }},
      {"k has a head_stride", [](Arguments& a) { a.k.head_stride += 1; }},
      {"v has a page_stride", [](Arguments& a) { a.v.page_stride += 2; }},
      {"out is not aligned to 16", [](Arguments& a) { a.out.data = static_cast<char*>(a.out.data) + 8; }},
  };
  for (const Kernel kernel : {prefill, decode}) expect_refusals(kernel, mistakes);
}

TEST(Refusals, OfFp8OnTensorCores) {
  const std::vector<Mistake> mistakes = {
      {"qk_size is 192", [](Arguments& a) { a.qk_size = 192; }},
      {"v_size is not a multiple of 16", [](Arguments& a) { a.v_size = 24; }},
      {"k has a token_stride that is not a multiple of 16", [](Arguments& a) { a.k.token_stride += 8; }},
  };
  for (const Kernel kernel : {prefill, decode}) expect_refusals(kernel, mistakes, kernels::Dtype::e5m2);
}

TEST(Refusals, OfPrefillsHeads) {
  expect_refusals(prefill, {{"qk_size is 264", [](Arguments& a) { a.qk_size = 264; }},
                            {"v_size is 264", [](Arguments& a) { a.v_size = 264; }}});
}

TEST(Refusals, OfDecodesWorkspace) {
  expect_refusals(decode, {{"workspace_bytes is", [](Arguments& a) { --a.workspace_bytes; }},
                           {"workspace is null", [](Arguments& a) { a.workspace = nullptr; }}});
}

TEST(Refusals, OfMerge) {
  EXPECT_THAT(merge({.partial_dtype = kernels::Dtype::fp16}).reason, StartsWith("partial_dtype"));
  EXPECT_THAT(merge({.tokens = 1, .heads = 1, .v_size = 1}).reason, StartsWith("a.out is null"));
  EXPECT_TRUE(merge({.tokens = 0, .heads = 1, .v_size = 1}).ok());
}

using LaunchErrors = WithSettings;

TEST_F(LaunchErrors, CarryTheDevicesReason) {
  simt::cpu::settings().shared_bytes_limit = 28'672;
  const Status status = prefill(Batch(cpu_back_end(), {}).arguments);
  EXPECT_EQ(status.code, Status::Code::launch_failed);
  EXPECT_THAT(status.reason, HasSubstr("shared memory"));
}

TEST(WorkspaceSize, NeverFallsAsASizeGrows) {
  for (const Arguments& mode :
       {Arguments{}, Arguments{.num_splits = 5}, Arguments{.batch_invariant = true}}) {
    for (const auto size :
         {&Arguments::total_q, &Arguments::q_heads, &Arguments::v_size, &Arguments::max_seqlen_k}) {
      Arguments arguments = mode;
      arguments.total_q = arguments.q_heads = arguments.v_size = 8;
      arguments.max_seqlen_k = 1000;
      std::size_t previous = 0;
      for (int value = 0; value < INT32_MAX / 2; value += 1 + value / 8) {
        arguments.*size = value;
        EXPECT_GE(workspace_size(arguments), previous) << value;
        previous = workspace_size(arguments);
      }
      EXPECT_GT(previous, 0);
    }
  }
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
