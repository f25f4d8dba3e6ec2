/* Two subjects that have only a build for the GPU. They need no CUDA, because nothing may call them. */
#include <attnfuzz/subject.h>
#include <stdlib.h>

static AttnfuzzStatus run(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  (void)state, (void)call, (void)reason;
  abort();
}

const AttnfuzzSubject* attnfuzz_subject(uint32_t index) {
  static const AttnfuzzSubject subjects[] = {
      {.abi_major = ATTNFUZZ_ABI_MAJOR,
       .abi_minor = ATTNFUZZ_ABI_MINOR,
       .name = "complete",
       .device = ATTNFUZZ_CUDA,
       .contract = "{\"dtypes\": [\"fp16\"], \"head_dims\": [96], \"features\": [\"causal\"]}",
       .run = run},
      {.abi_major = ATTNFUZZ_ABI_MAJOR,
       .abi_minor = ATTNFUZZ_ABI_MINOR,
       .name = "partial",
       .device = ATTNFUZZ_CUDA,
       .contract = "{\"dtypes\": [\"bf16\"], \"features\": [\"gqa\"], \"without\": [\"stream\"]}",
       .run = run}};
  return index < 2 ? &subjects[index] : NULL;
}
