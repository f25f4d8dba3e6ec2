/* A merge that was built for interface 1.3, whose subjects end before the member `delta`. */
#include <attnfuzz/subject.h>
#include <math.h>

static float* at(const AttnfuzzTensor* tensor, int64_t first, int64_t second) {
  return (float*)tensor->data + first * tensor->strides[0] + second * tensor->strides[1];
}

static AttnfuzzStatus merge(const AttnfuzzMerge* call, AttnfuzzReason* reason) {
  (void)reason;
  for (int64_t token = 0; token < call->out.shape[0]; ++token) {
    for (int64_t head = 0; head < call->out.shape[1]; ++head) {
      const double gap = (double)*at(&call->a_lse, head, token) - *at(&call->b_lse, head, token);
      for (int64_t c = 0; c < call->out.shape[2]; ++c) {
        at(&call->out, token, head)[c] = (float)(at(&call->a, token, head)[c] / (1 + exp(-gap)) +
                                                 at(&call->b, token, head)[c] / (1 + exp(gap)));
      }
    }
  }
  return ATTNFUZZ_OK;
}

/* This stands for whatever follows the subject in such a library. */
static AttnfuzzStatus not_a_member(const AttnfuzzDelta* call, AttnfuzzReason* reason) {
  (void)call;
  (void)reason;
  return ATTNFUZZ_REFUSED;
}

const AttnfuzzSubject* attnfuzz_subject(uint32_t index) {
  static const AttnfuzzSubject subject = {
      .abi_major = 1,
      .abi_minor = 3,
      .name = "previous",
      .device = ATTNFUZZ_CPU,
      .contract =
          "{\"features\": [\"merge\"], \"without\": [\"one_empty\", \"both_empty\", \"strides\"],"
          " \"dtypes\": [\"fp32\"], \"head_dims\": [8], \"max_tokens\": 9, \"max_heads\": 3}",
      .merge = merge,
      .delta = not_a_member};
  return index == 0 ? &subject : NULL;
}
