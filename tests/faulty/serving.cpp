// Subjects that misread FP8, MLA, a tree, a chunk or a cache layout, and leave the rest to the plain kernel.
#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "tests/faulty/faulty.hpp"

namespace attnfuzz::faulty {
namespace {

using kernels::Arguments;

template <void (*kSpoil)(const AttnfuzzCall&, Arguments&)>
AttnfuzzStatus spoiled(void* /*state*/, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  Arguments arguments = subjects::arguments_of(*call);
  kSpoil(*call, arguments);
  return subjects::status_of(kernels::plain(arguments), reason);
}

void e5m2_as_e4m3(const AttnfuzzCall& /*call*/, Arguments& a) {
  if (a.kv_dtype) a.kv_dtype = kernels::Dtype::e4m3;
}
void no_v_descale(const AttnfuzzCall& /*call*/, Arguments& a) { a.v_descale = {}; }
void no_q_descale(const AttnfuzzCall& /*call*/, Arguments& a) { a.q_descale = {}; }
void scalar_descales(const AttnfuzzCall& /*call*/, Arguments& a) {
  a.k_descale.head_stride = a.v_descale.head_stride = 0;
}

/// An error of 2%, where the usual tests of FP8 kernels allow 0.15.
void descale_slightly_off(const AttnfuzzCall& call, Arguments& a) {
  if (call.k_descale.data != nullptr) a.softmax_scale *= 1.02F;
}

void no_rope(const AttnfuzzCall& /*call*/, Arguments& a) { a.qk_size = std::min(a.qk_size, a.v_size); }
void scale_of_v(const AttnfuzzCall& /*call*/, Arguments& a) {
  a.softmax_scale = 1 / std::sqrt(static_cast<float>(a.v_size));
}
void v_after_rope(const AttnfuzzCall& /*call*/, Arguments& a) {
  if (a.v.data == a.k.data) a.v.data = static_cast<const std::uint16_t*>(a.k.data) + (a.qk_size - a.v_size);
}

void tree_as_chain(const AttnfuzzCall& /*call*/, Arguments& a) {
  a.causal = a.causal || a.tree_mask.data != nullptr;
  a.tree_mask = {};
}
void first_tree(const AttnfuzzCall& /*call*/, Arguments& a) { a.tree_mask.request_stride = 0; }
void root_mask_for_all(const AttnfuzzCall& /*call*/, Arguments& a) { a.tree_mask.row_stride = 0; }

void no_chunk(const AttnfuzzCall& /*call*/, Arguments& a) { a.chunk = 0; }
void sliding_chunk(const AttnfuzzCall& /*call*/, Arguments& a) {
  if (a.chunk > 0) a.window_left = std::exchange(a.chunk, 0) - 1;
}

/// Right for a 16-bit cache, whose groups have 8 columns.
void groups_of_8(const AttnfuzzCall& /*call*/, Arguments& a) {
  if (a.k_column_group != 16) return;
  a.k_column_group = 8;
  a.k.token_stride = 8;
  a.k_group_stride /= 2;
}
void slots_before_heads(const AttnfuzzCall& call, Arguments& a) {
  if (call.cache_layout == nullptr) return;
  a.k.head_stride = a.v.head_stride = a.qk_size;
  a.k.token_stride = a.v.token_stride = std::int64_t{a.kv_heads} * a.qk_size;
}
void all_k_before_v(const AttnfuzzCall& call, Arguments& a) {
  if (call.cache_layout == nullptr) return;
  a.k.head_stride = a.v.head_stride = a.qk_size;
  a.k.token_stride = a.v.token_stride = std::int64_t{a.kv_heads} * a.qk_size;
  a.v.data = static_cast<const std::uint16_t*>(a.k.data) + a.k.page_stride / 2;
}

AttnfuzzSubject claiming(const char* name, const std::string& features, Run run,
                         const std::string& more = "") {
  static std::deque<std::string> contracts;
  contracts.push_back(R"({"dtypes": ["bf16"], "head_dims": [32], "page_sizes": [4], "max_work": 20000000, )" +
                      more + R"("features": ["packed", "paged", )" + features + "]}");
  return subjects::subject(name, nullptr, contracts.back(), run);
}

}  // namespace
}  // namespace attnfuzz::faulty

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  using namespace attnfuzz::faulty;
  static const std::vector<AttnfuzzSubject> all{
      claiming("e5m2_as_e4m3", R"("fp8_kv")", spoiled<e5m2_as_e4m3>),
      claiming("no_v_descale", R"("descale")", spoiled<no_v_descale>),
      claiming("no_q_descale", R"("descale", "fp8_qkv")", spoiled<no_q_descale>),
      claiming("scalar_descales", R"("descale_per_head")", spoiled<scalar_descales>),
      claiming("descale_slightly_off", R"("descale")", spoiled<descale_slightly_off>),
      claiming("no_rope", R"("mla")", spoiled<no_rope>),
      claiming("scale_of_v", R"("mla")", spoiled<scale_of_v>),
      claiming("absorbed_no_rope", R"("mla_absorbed")", spoiled<no_rope>),
      claiming("v_after_rope", R"("mla_absorbed")", spoiled<v_after_rope>),
      claiming("tree_as_chain", R"("tree")", spoiled<tree_as_chain>),
      claiming("first_tree", R"("tree")", spoiled<first_tree>),
      claiming("root_mask_for_all", R"("tree")", spoiled<root_mask_for_all>),
      claiming("no_chunk", R"("chunk")", spoiled<no_chunk>),
      claiming("sliding_chunk", R"("chunk")", spoiled<sliding_chunk>, R"("always": ["causal"], )"),
      claiming("groups_of_8", R"("fp8_kv")", spoiled<groups_of_8>, R"("cache_layouts": ["vllm_v0"], )"),
      claiming("slots_before_heads", R"("gqa")", spoiled<slots_before_heads>,
               R"("cache_layouts": ["PHSD"], )"),
      claiming("all_k_before_v", R"("gqa")", spoiled<all_k_before_v>, R"("cache_layouts": ["PSH2D"], )")};
  return index < all.size() ? &all[index] : nullptr;
}
