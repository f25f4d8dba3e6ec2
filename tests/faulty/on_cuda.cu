#include <cuda_runtime.h>

#include "tests/faulty/faulty.hpp"

namespace attnfuzz::faulty {
namespace {

__global__ void read_one(const volatile unsigned short* address) { (void)*address; }
__global__ void flip_one(unsigned short* address) { *address ^= 1U; }
__global__ void spin(const volatile int* zero) {
  while (*zero == 0) {
  }
}

cudaStream_t stream_of(const AttnfuzzCall* call) { return static_cast<cudaStream_t>(call->stream); }

AttnfuzzStatus reads_past_v(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  std::int64_t end = 1;
  for (int i = 0; i < call->v.ndim; ++i) end += (call->v.shape[i] - 1) * call->v.strides[i];
  if (triggered(call))
    read_one<<<1, 1, 0, stream_of(call)>>>(static_cast<unsigned short*>(call->v.data) + end);
  return right(state, call, reason);
}

AttnfuzzStatus writes_q(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  const AttnfuzzStatus status = right(state, call, reason);
  if (triggered(call)) flip_one<<<1, 1, 0, stream_of(call)>>>(static_cast<unsigned short*>(call->q.data));
  return status;
}

AttnfuzzStatus hangs(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  if (triggered(call)) spin<<<1, 1, 0, stream_of(call)>>>(static_cast<int*>(call->cu_seqlens_q.data));
  return right(state, call, reason);
}

AttnfuzzStatus bad_launch(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  if (!triggered(call)) return right(state, call, reason);
  flip_one<<<1, 4096, 0, stream_of(call)>>>(nullptr);
  return attnfuzz_because(reason, ATTNFUZZ_FAILED, cudaGetErrorString(cudaGetLastError()));
}

AttnfuzzStatus default_stream(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  AttnfuzzCall changed = *call;
  changed.stream = nullptr;
  return right(state, &changed, reason);
}

/// Right on any stream, but cannot be captured.
AttnfuzzStatus waits(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  cudaStreamSynchronize(stream_of(call));
  return right(state, call, reason);
}

constexpr const char* kWithoutGraphs =
    R"({"dtypes": ["bf16"], "head_dims": [32], "features": ["causal"], "max_work": 20000000})";

}  // namespace
}  // namespace attnfuzz::faulty

const AttnfuzzSubject* attnfuzz_subject(std::uint32_t index) {
  using namespace attnfuzz::faulty;
  static const std::vector<AttnfuzzSubject> all{
      named("reads_past_v", reads_past_v),
      named("writes_q", writes_q),
      named("hangs", hangs),
      named("bad_launch", bad_launch),
      with_contract(kWithoutGraphs, named("default_stream", default_stream)),
      named("waits_in_capture", waits),
      with_contract(kWithoutGraphs, named("waits", waits))};
  return index < all.size() ? &all[index] : nullptr;
}
