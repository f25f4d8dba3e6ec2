// Where named caches, a V inside K and descales lie, by the formulas of the libraries that use them.
#include <gtest/gtest.h>

#include <functional>
#include <map>

#include "harness/attention/call_buffers.hpp"
#include "problem/case.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

Case case_with(const std::string& compute, const std::string& placement) {
  return parse_case(R"({"format": "attnfuzz-case", "version": 2, "calls": [{"compute": {"dtype": "fp16", )" +
                    compute +
                    R"(}, "placement": {"paging": {"page_size": 4, "pool_pages": 5, "table": [[3, 1]]})" +
                    placement + "}}]}");
}
const std::string kOneRequest =
    R"("heads": {"q": 3, "qk_size": 32}, "requests": [{"q_len": 1, "kv_len": 7}])";

struct Placed {
  explicit Placed(Case given)
      : c(std::move(given)), inputs(make_inputs(c.calls.front())), stage(arena, contract, c.calls) {
    stage.prepare(c.calls.front(), inputs);
    stage.upload();
  }
  std::unique_ptr<Device> device = open_cpu();
  Arena arena{*device};
  Contract contract;
  Case c;
  LogicalInputs inputs;
  CallBuffers stage;
};

/// Elements from K's first, or from V's in a buffer of its own.
using Formula = std::function<int(int is_v, int page, int slot, int head, int column)>;

void expect_at(const Placed& placed, bool fused, const Formula& formula) {
  const AttnfuzzCall& a = placed.stage.arguments();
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
    EXPECT_EQ(placed.stage.arguments().cache_layout, name);
    expect_at(placed, name.find('2') != std::string::npos, formula);
  }
}

TEST(NamedCaches, GroupTheOlderVllmKeysInSixteenBytes) {
  for (const int x : {8, 16}) {
    const Placed placed(
        case_with(kOneRequest + (x == 16 ? R"(, "fp8": {"dtype": "e4m3"})" : ""), R"(, "cache": "vllm_v0")"));
    EXPECT_EQ(placed.stage.arguments().k.shape[4], x);
    expect_at(placed, false, [=](int v, int p, int s, int h, int c) {
      return v == 1 ? ((p * 3 + h) * 32 + c) * 4 + s : (((p * 3 + h) * (32 / x) + c / x) * 4 + s) * x + c % x;
    });
  }
}

TEST(AbsorbedMla, HasVInTheFirstColumnsOfK) {
  const Placed placed(case_with(
      R"("heads": {"q": 2, "kv": 1, "qk_size": 576, "v_size": 512}, "v_in_k": true, "requests": [{"q_len": 1, "kv_len": 7}])",
      ""));
  EXPECT_EQ(placed.stage.arguments().v.data, placed.stage.arguments().k.data);
  expect_at(placed, true, [](int, int p, int s, int, int c) { return (p * 4 + s) * 576 + c; });
}

TEST(CaseVersions, AreTheOldestThatHoldsTheCase) {
  EXPECT_NE(case_text(case_with(kOneRequest, "")).find(R"("version": 1)"), std::string::npos);
  for (const char* more : {R"("chunk": 4)", R"("tree": {"parents": [-1]})",
                           R"("fp8": {"dtype": "e5m2", "k_descale": 2, "v_descale": [1, 2, 3]})"}) {
    const Case c = case_with(kOneRequest + ", " + more, "");
    EXPECT_NE(case_text(c).find(R"("version": 2)"), std::string::npos) << more;
    EXPECT_TRUE(parse_case(case_text(c)) == c) << more;
  }
}

TEST(CaseVersions, RefuseWhatIsImpossibleByItsField) {
  for (const auto& [more, words] : std::map<std::string, std::string>{
           {R"("chunk": -1)", "compute.chunk"},
           {R"("tree": {"parents": [-1, 1]})", "tree.parents[1]: must be an earlier node"},
           {R"("tree": {}, "alignment": "top_left")", "compute.tree: cannot go with"},
           {R"("fp8": {"dtype": "bf16"})", "fp8.dtype"},
           {R"("fp8": {"dtype": "e4m3", "k_descale": 0})", "fp8.k_descale: must be from"},
           {R"("fp8": {"dtype": "e4m3", "v_descale": [1, 2]})", "there are 3 KV heads"},
           {R"("fp8": {"dtype": "e4m3", "q_descale": 2})", "needs with_q"},
           {R"("v_in_k": true)", "needs a v_size below qk_size"}}) {
    try {
      case_with(std::string(kOneRequest).append(", ").append(more), "");
      ADD_FAILURE() << more;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
    }
  }
}

}  // namespace
}  // namespace attnfuzz
