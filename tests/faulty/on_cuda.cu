#include <cuda_runtime.h>

#include <algorithm>

#include "tests/faulty/faulty.hpp"

namespace attnfuzz::faulty {
namespace {

__global__ void read_one(const volatile unsigned short* address) { (void)*address; }
__global__ void flip_one(unsigned short* address) { *address ^= 1U; }
__global__ void spin(const volatile int* zero) {
  while (*zero == 0) {
  }
}

__global__ void race(int* sink) {
  __shared__ volatile int word;
  word = static_cast<int>(threadIdx.x);
  sink[threadIdx.x] = word;
}
__global__ void read_to(const int* source, int* sink) { *sink = *source; }
__global__ void sync_others() {
  // Lane 16 is not in its own mask.
  if (threadIdx.x <= 16) __syncwarp(0xffffU);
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

/// Each of these leaves the results right, so only a sanitizer can tell.
enum class Mistake { overrun, race, unset, bad_mask };

template <Mistake kMistake>
AttnfuzzStatus makes_mistake(void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
  static int* const memory = [] {
    void* allocated = nullptr;
    cudaMalloc(&allocated, 100 * sizeof(int));
    return static_cast<int*>(allocated);
  }();
  if (call->causal != 0) {
    if (kMistake == Mistake::overrun) read_to<<<1, 1, 0, stream_of(call)>>>(memory + 100, memory);
    if (kMistake == Mistake::race) race<<<1, 64, 0, stream_of(call)>>>(memory);
    if (kMistake == Mistake::unset) read_to<<<1, 1, 0, stream_of(call)>>>(memory + 1, memory);
    if (kMistake == Mistake::bad_mask) sync_others<<<1, 32, 0, stream_of(call)>>>();
  }
  return right(state, call, reason);
}

int planned_rows = 0;

/// Sizes its grid by the lengths that it was last told on the host, which a graph keeps from its capture.
AttnfuzzSubject bakes_lengths() {
  AttnfuzzSubject subject =
      named("bakes_lengths", [](void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
        AttnfuzzCall changed = *call;
        changed.max_seqlen_q = planned_rows;
        return right(state, &changed, reason);
      });
  subject.plan = [](void*, const AttnfuzzCall* call, const AttnfuzzHostIndices* host, AttnfuzzReason*) {
    planned_rows = 0;
    for (int b = 0; b < call->seqused_k.shape[0]; ++b)
      planned_rows = std::max(planned_rows, host->cu_seqlens_q[b + 1] - host->cu_seqlens_q[b]);
    return ATTNFUZZ_OK;
  };
  return subject;
}

/// Lets the offset of a page of V wrap at 2^32 elements, for the first page of the first request.
AttnfuzzSubject wraps_offsets() {
  static std::int64_t wrapped = 0;
  AttnfuzzSubject subject =
      named("wraps_offsets", [](void* state, const AttnfuzzCall* call, AttnfuzzReason* reason) {
        AttnfuzzCall changed = *call;
        changed.v.data = static_cast<unsigned short*>(call->v.data) - wrapped;
        return right(state, &changed, reason);
      });
  subject.plan = [](void*, const AttnfuzzCall* call, const AttnfuzzHostIndices* host, AttnfuzzReason*) {
    const bool has_page = host->block_table != nullptr && call->seqused_k.shape[0] > 0;
    wrapped = has_page ? (host->block_table[0] * call->v.strides[0]) >> 32 << 32 : 0;
    return ATTNFUZZ_OK;
  };
  return subject;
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
      with_contract(kWithoutGraphs, named("waits", waits)),
      bakes_lengths(),
      wraps_offsets(),
      with_contract(kWithoutGraphs, named("memcheck", makes_mistake<Mistake::overrun>)),
      with_contract(kWithoutGraphs, named("racecheck", makes_mistake<Mistake::race>)),
      with_contract(kWithoutGraphs, named("initcheck", makes_mistake<Mistake::unset>)),
      with_contract(kWithoutGraphs, named("synccheck", makes_mistake<Mistake::bad_mask>))};
  return index < all.size() ? &all[index] : nullptr;
}
