// The arguments that the kernels of the delta rule refuse before they run.
#include <gmock/gmock.h>

#include <array>
#include <attnfuzz/kernels/delta.hpp>

namespace attnfuzz::kernels::testing {
namespace {

struct DeltaMistake {
  const char* reason;
  void (*make)(DeltaArguments&);
};

void expect_delta_refusals(Status (*kernel)(const DeltaArguments&),
                           const std::vector<DeltaMistake>& mistakes) {
  alignas(16) static constexpr std::array<std::uint16_t, 32> kZeros{};
  alignas(16) std::array<std::uint16_t, 16> out{};
  out.fill(1);
  const auto untouched = out;
  const Input zeros{kZeros.data(), 16, 16, 1, 16};
  const DeltaArguments valid{.sequences = 1,
                             .qk_heads = 1,
                             .v_heads = 1,
                             .k_size = 16,
                             .v_size = 16,
                             .length = 1,
                             .q = zeros,
                             .k = zeros,
                             .v = zeros,
                             .g = zeros,
                             .beta = zeros,
                             .out = {out.data(), 16, 16, 1, 16}};
  for (const DeltaMistake& mistake : mistakes) {
    DeltaArguments arguments = valid;
    mistake.make(arguments);
    const Status status = kernel(arguments);
    EXPECT_EQ(status.code, Status::Code::refused) << mistake.reason;
    EXPECT_THAT(status.reason, ::testing::HasSubstr(mistake.reason));
  }
  EXPECT_EQ(out, untouched);
  EXPECT_TRUE(kernel(valid).ok());
  EXPECT_THAT(out, ::testing::Each(0));
}

TEST(DeltaRefusals, OfBothKernels) {
  const std::vector<DeltaMistake> mistakes{
      {"FP8", [](DeltaArguments& a) { a.dtype = kernels::Dtype::e4m3; }},
      {"FP8", [](DeltaArguments& a) { a.state_dtype = kernels::Dtype::e4m3; }},
      {"must not be negative", [](DeltaArguments& a) { a.sequences = -1; }},
      {"must not be negative", [](DeltaArguments& a) { a.length = -1; }},
      {"multiple of qk_heads", [](DeltaArguments& a) { a.qk_heads = 0; }},
      {"multiple of qk_heads", [](DeltaArguments& a) { a.qk_heads = 2; }},
      {"limit", [](DeltaArguments& a) { a.k_size = 257; }},
      {"limit", [](DeltaArguments& a) { a.v_size = 0; }},
      {"above 2^32", [](DeltaArguments& a) { a.sequences = INT32_MAX; }},
      {"needs a_log and dt_bias", [](DeltaArguments& a) { a.gate = DeltaArguments::Gate::softplus; }},
      {"drafts need", [](DeltaArguments& a) { a.drafts = 2; }}};
  for (const auto kernel : {delta_recurrent, delta_chunked}) expect_delta_refusals(kernel, mistakes);
}

TEST(DeltaRefusals, OfTheChunkedKernel) {
  expect_delta_refusals(
      delta_chunked,
      {{"only fp16 and bf16", [](DeltaArguments& a) { a.dtype = kernels::Dtype::fp32; }},
       {"limit", [](DeltaArguments& a) { a.k_size = 144; }},
       {"multiples of 16", [](DeltaArguments& a) { a.k_size = 8; }},
       {"multiples of 16", [](DeltaArguments& a) { a.v_size = 24; }},
       {"contiguous", [](DeltaArguments& a) { a.k.column_stride = 2; }},
       {"aligned to 8 bytes", [](DeltaArguments& a) { a.v.data = static_cast<const char*>(a.v.data) + 4; }},
       {"no state after each token", [](DeltaArguments& a) {
          static constexpr std::int32_t kOne = 1;
          a.drafts = 1;
          a.state_indices = a.num_accepted = &kOne;
          a.final_state.data = a.out.data;
        }}});
}

}  // namespace
}  // namespace attnfuzz::kernels::testing
