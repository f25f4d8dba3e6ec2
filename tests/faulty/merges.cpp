// Subjects that merge: right ones under other conventions, and one for each mistake.
#include <attnfuzz/subject.h>

#include <array>
#include <utility>

#include "problem/tensor/dtype.hpp"
#include "tests/faulty/merge_models.hpp"

namespace attnfuzz::faulty {
namespace {

enum class Access { right, lse_transposed, skips_empty_rows, writes_part, writes_gap, overruns };

constexpr const char* kLikeVllm =
    R"({"features": ["merge", "lse", "plus_infinity", "dirty_empty", "fp32_partials"],
    "dtypes": ["fp16", "bf16", "fp32"], "head_dims": [8, 64], "max_work": 40000000})";
constexpr const char* kLikeFlashInfer = R"({"features": ["merge"], "always": ["lse"], "without": ["strides"],
    "lse_base": "2", "lse_layout": "th", "empty_lse": "+inf", "max_work": 40000000})";

struct Merger {
  const char* name;
  MergeModel model;
  Access access = Access::right;
  const char* contract = kLikeVllm;
};

constexpr Merger with_mistake(const char* name, MergeMistake mistake) {
  MergeModel model;
  model.mistake = mistake;
  return {name, model};
}

constexpr MergeModel in_base_2() {
  MergeModel model;
  model.base_2 = true;
  return model;
}

constexpr std::array kMergers{Merger{"right"},
                              Merger{"right_in_base_2", in_base_2(), Access::right, kLikeFlashInfer},
                              with_mistake("plus_infinity_not_empty", MergeMistake::plus_infinity_not_empty),
                              with_mistake("both_empty_nan", MergeMistake::both_empty_nan),
                              with_mistake("weights_swapped", MergeMistake::weights_swapped),
                              with_mistake("no_maximum", MergeMistake::no_maximum),
                              with_mistake("empty_output_read", MergeMistake::empty_output_read),
                              with_mistake("lse_is_maximum", MergeMistake::lse_is_maximum),
                              with_mistake("narrow_weights", MergeMistake::narrow_weights),
                              Merger{"lse_base", in_base_2()},
                              Merger{"lse_transposed", {}, Access::lse_transposed},
                              Merger{"skips_empty_rows", {}, Access::skips_empty_rows},
                              Merger{"writes_part", {}, Access::writes_part},
                              Merger{"writes_gap", {}, Access::writes_gap},
                              Merger{"overruns", {}, Access::overruns}};

Dtype type_of(const AttnfuzzTensor& tensor) {
  return tensor.dtype.code == ATTNFUZZ_BFLOAT ? Dtype::bf16
         : tensor.dtype.bits == 16            ? Dtype::fp16
                                              : Dtype::fp32;
}

std::byte* element_of(const AttnfuzzTensor& tensor, std::int64_t token, std::int64_t head,
                      std::int64_t column) {
  const std::int64_t* strides = tensor.strides;
  return static_cast<std::byte*>(tensor.data) +
         (token * strides[0] + head * strides[1] + column * strides[2]) * (tensor.dtype.bits / 8);
}

void merge_row(const Merger& merger, const AttnfuzzMerge& call, std::int64_t token, std::int64_t head) {
  const bool like_flashinfer = merger.contract == kLikeFlashInfer;
  const auto lse_of = [&](const AttnfuzzTensor& lse) -> float& {
    const bool token_major = like_flashinfer || merger.access == Access::lse_transposed;
    return static_cast<float*>(
        lse.data)[token_major ? token * call.out.shape[1] + head : head * lse.strides[0] + token];
  };
  MergeModel model = merger.model;
  const float lse = model.weigh(lse_of(call.a_lse), lse_of(call.b_lse));
  if (lse == -INFINITY && merger.access == Access::skips_empty_rows) return;
  if (call.lse.data != nullptr) lse_of(call.lse) = like_flashinfer && lse == -INFINITY ? INFINITY : lse;
  for (std::int64_t column = 0; column < call.out.shape[2]; ++column) {
    const float value = model.value(load(type_of(call.a), element_of(call.a, token, head, column)),
                                    load(type_of(call.b), element_of(call.b, token, head, column)));
    store(type_of(call.out), value, element_of(call.out, token, head, column));
  }
}

AttnfuzzStatus merge_with(const Merger& merger, const AttnfuzzMerge& call) {
  const auto [tokens, heads, size] = std::array{call.out.shape[0], call.out.shape[1], call.out.shape[2]};
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (std::int64_t head = 0; head < heads; ++head) merge_row(merger, call, token, head);
  }
  if (tokens == 0) return ATTNFUZZ_OK;
  if (merger.access == Access::writes_part) *element_of(call.b, 0, 0, 0) ^= std::byte{1};
  if (merger.access == Access::writes_gap && heads > 1 && call.out.strides[1] > size &&
      call.out.strides[0] > call.out.strides[1])
    *element_of(call.out, 0, 0, size) = std::byte{0};
  if (merger.access == Access::overruns)
    *element_of(call.out, 0, 0, 0) = *element_of(call.a, tokens - 1, heads - 1, size);
  return ATTNFUZZ_OK;
}

template <std::size_t... kIndices>
constexpr auto entries(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{AttnfuzzSubject{.abi_major = ATTNFUZZ_ABI_MAJOR,
                                    .abi_minor = ATTNFUZZ_ABI_MINOR,
                                    .name = kMergers[kIndices].name,
                                    .device = ATTNFUZZ_CPU,
                                    .contract = kMergers[kIndices].contract,
                                    .merge = [](const AttnfuzzMerge* call, AttnfuzzReason*) {
                                      return merge_with(kMergers[kIndices], *call);
                                    }}...};
}

}  // namespace
}  // namespace attnfuzz::faulty

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  using namespace attnfuzz::faulty;
  static const auto subjects = entries(std::make_index_sequence<kMergers.size()>());
  return index < subjects.size() ? &subjects[index] : nullptr;
}
