// Where named caches, a V inside K and descales lie, by the formulas of the libraries that use them.
#include <gtest/gtest.h>

#include <functional>
#include <map>

#include "harness/attention/call_buffers.hpp"
#include "tests/support/attention.hpp"

namespace attnfuzz::attention {
namespace {

Case case_with(const std::string& compute, const std::string& placement) {
  return case_from(R"({"format": "attnfuzz-case", "version": 2, "calls": [{"compute": {"dtype": "fp16", )" +
                   compute +
                   R"(}, "placement": {"paging": {"page_size": 4, "pool_pages": 5, "table": [[3, 1]]})" +
                   placement + "}}]}");
}
const std::string kOneRequest =
    R"("heads": {"q": 3, "qk_size": 32}, "requests": [{"q_len": 1, "kv_len": 7}])";

struct Placed {
  explicit Placed(Case to_place)
      : c(std::move(to_place)), inputs(make_inputs(c.calls.front())), buffers(arena, contract, c.calls) {
    buffers.prepare(c.calls.front(), inputs);
    buffers.tensors().upload();
  }
  std::unique_ptr<Device> device = open_cpu();
  Arena arena{*device};
  Contract contract;
  Case c;
  LogicalInputs inputs;
  CallBuffers buffers;
};

/// Elements from K's first, or from V's in a buffer of its own.
using Formula = std::function<int(int is_v, int page, int slot, int head, int column)>;

void expect_at(const Placed& placed, bool fused, const Formula& formula) {
  const AttnfuzzCall& a = placed.buffers.arguments();
  for (const int is_v : {0, 1}) {
    const DenseTensor& meant = is_v == 1 ? placed.inputs.v : placed.inputs.k;
    const TensorView flat{static_cast<const std::byte*>(is_v == 1 && !fused ? a.v.data : a.k.data),
                          meant.dtype()};
    for (int n = 0; n < 7 * meant.heads() * meant.columns(); ++n) {
      const int key = n / meant.columns() / meant.heads();
      const int head = n / meant.columns() % meant.heads();
      const int column = n % meant.columns();
      ASSERT_EQ(flat.at(0, 0, formula(is_v, key < 4 ? 3 : 1, key % 4, head, column)),
                meant.from(0).at(key, head, column))
          << n;
    }
  }
}

TEST(NamedCaches, LieAsTheirNamesSay) {
  const std::map<std::string, Formula> formulas{
      {"PSHD", [](int, int p, int s, int h, int c) { return ((p * 4 + s) * 3 + h) * 32 + c; }},
      {"PHSD", [](int, int p, int s, int h, int c) { return ((p * 3 + h) * 4 + s) * 32 + c; }},
      {"2PSHD", [](int v, int p, int s, int h, int c) { return (((v * 5 + p) * 4 + s) * 3 + h) * 32 + c; }},
      {"P2SHD", [](int v, int p, int s, int h, int c) { return (((p * 2 + v) * 4 + s) * 3 + h) * 32 + c; }},
      {"P2HSD", [](int v, int p, int s, int h, int c) { return (((p * 2 + v) * 3 + h) * 4 + s) * 32 + c; }},
      {"PSH2D", [](int v, int p, int s, int h, int c) { return ((p * 4 + s) * 3 + h) * 64 + v * 32 + c; }},
      {"PHS2D", [](int v, int p, int s, int h, int c) { return ((p * 3 + h) * 4 + s) * 64 + v * 32 + c; }}};
  for (const auto& [name, formula] : formulas) {
    SCOPED_TRACE(name);
    const Placed placed(case_with(kOneRequest, R"(, "cache": ")" + name + '"'));
    EXPECT_EQ(placed.buffers.arguments().cache_layout, name);
    expect_at(placed, name.find('2') != std::string::npos, formula);
  }
}

TEST(NamedCaches, GroupTheOlderVllmKeysInSixteenBytes) {
  for (const int x : {8, 16}) {
    const Placed placed(
        case_with(kOneRequest + (x == 16 ? R"(, "fp8": {"dtype": "e4m3"})" : ""), R"(, "cache": "vllm_v0")"));
    EXPECT_EQ(placed.buffers.arguments().k.shape[4], x);
    expect_at(placed, false, [=](int v, int p, int s, int h, int c) {
      return v == 1 ? ((p * 3 + h) * 32 + c) * 4 + s : (((p * 3 + h) * (32 / x) + c / x) * 4 + s) * x + c % x;
    });
  }
}

TEST(AbsorbedMla, HasVInTheFirstColumnsOfK) {
  const Placed placed(case_with(
      R"("heads": {"q": 2, "kv": 1, "qk_size": 576, "v_size": 512}, "v_in_k": true, "requests": [{"q_len": 1, "kv_len": 7}])",
      ""));
  EXPECT_EQ(placed.buffers.arguments().v.data, placed.buffers.arguments().k.data);
  expect_at(placed, true, [](int, int p, int s, int, int c) { return (p * 4 + s) * 576 + c; });
}

TEST(PassedTypes, HaveTheCodesOfTheCInterface) {
  for (const auto& [dtype, code] : {std::pair<Dtype, int>{Dtype::fp16, ATTNFUZZ_FLOAT},
                                    {Dtype::bf16, ATTNFUZZ_BFLOAT},
                                    {Dtype::fp32, ATTNFUZZ_FLOAT},
                                    {Dtype::e4m3, ATTNFUZZ_E4M3},
                                    {Dtype::e5m2, ATTNFUZZ_E5M2}})
    EXPECT_EQ(passed_as(dtype).code, code) << name_of(dtype);
  for (const Dtype dtype : every<Dtype>()) EXPECT_EQ(format_in(passed_as(dtype)), dtype);
  EXPECT_EQ(format_in(kInt32), std::nullopt);
}

}  // namespace
}  // namespace attnfuzz::attention
