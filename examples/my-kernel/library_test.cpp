// The bundled kernels are also an ordinary library. attnfuzz::kernels_cuda takes device pointers instead.
#include <gtest/gtest.h>

#include <attnfuzz/kernels/attention.hpp>
#include <cstdint>

namespace {

namespace kernels = attnfuzz::kernels;

TEST(BundledKernels, AverageTheValuesOfEqualKeys) {
  const float q[] = {1};
  const float k[] = {3, 3};
  const float v[] = {2, 8};
  float out[] = {0};
  const std::int32_t q_starts[] = {0, 1};
  const std::int32_t k_starts[] = {0, 2};

  kernels::Arguments args;
  args.dtype = kernels::Dtype::fp32;
  args.batch = args.total_q = args.max_seqlen_q = 1;
  args.q_heads = args.kv_heads = args.qk_size = args.v_size = 1;
  args.max_seqlen_k = 2;
  args.q = {q, 1, 1};
  args.k = {k, 1, 1};
  args.v = {v, 1, 1};
  args.out = {out, 1, 1};
  args.cu_seqlens_q = q_starts;
  args.cu_seqlens_k = k_starts;
  args.softmax_scale = 1;

  const kernels::Status status = kernels::plain(args);
  ASSERT_TRUE(status.ok()) << status.reason;
  EXPECT_FLOAT_EQ(out[0], 5);
}

}  // namespace
