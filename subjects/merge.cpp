#include "subjects/adapter.hpp"

namespace attnfuzz::subjects {
namespace {

#ifdef ATTNFUZZ_SIMT_CPU
constexpr const char* kMergeWorkLimit = R"(, "max_work": 67108864)";
#else
constexpr const char* kMergeWorkLimit = "";
#endif

kernels::Partial partial_of(const AttnfuzzTensor& out, const AttnfuzzTensor& lse) {
  return {{out.data, out.strides[0], out.strides[1], out.strides[2]},
          {static_cast<const float*>(lse.data), lse.strides[0], lse.strides[1]}};
}

AttnfuzzStatus merge_parts(const AttnfuzzMerge* call, AttnfuzzReason* reason) {
  const AttnfuzzTensor& out = call->out;
  const AttnfuzzTensor& lse = call->lse;
  return status_of(kernels::merge({.dtype = kernel_dtype(out.dtype),
                                   .partial_dtype = kernel_dtype(call->a.dtype),
                                   .tokens = static_cast<int>(out.shape[0]),
                                   .heads = static_cast<int>(out.shape[1]),
                                   .v_size = static_cast<int>(out.shape[2]),
                                   .a = partial_of(call->a, call->a_lse),
                                   .b = partial_of(call->b, call->b_lse),
                                   .out = {out.data, out.strides[0], out.strides[1], out.strides[2]},
                                   .lse = {static_cast<float*>(lse.data), lse.strides[0], lse.strides[1]},
                                   .stream = call->stream}),
                   reason);
}

}  // namespace

const AttnfuzzSubject* merge() {
  static const std::string text = std::string(R"({
      "features": ["merge", "lse", "plus_infinity", "dirty_empty", "fp32_partials"],
      "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"multiple_of": 1, "max": 1024}, "alignment": 1,
      "index_alignment": 4, "strided_columns": true, "strided_lse": true)") +
                                  kMergeWorkLimit + "}";
  static const AttnfuzzSubject entry = [] {
    AttnfuzzSubject made = subject("merge", "the merge of two partial results", text, nullptr);
    made.merge = merge_parts;
    return made;
  }();
  return &entry;
}

}  // namespace attnfuzz::subjects
