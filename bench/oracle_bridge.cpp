// The one C function through which the benchmarks call the oracles.
#include <algorithm>
#include <cstdio>

#include "oracle/attention/gpu/oracle.hpp"
#include "oracle/attention/judge.hpp"

/// One causal bf16 request. Each tensor is contiguous, as [tokens, heads, head_size].
struct OracleCall {
  const std::byte* q;
  const std::byte* k;
  const std::byte* v;
  const std::byte* out;
  int tokens, q_heads, kv_heads, head_size;
  int threads;  ///< 0 selects the GPU oracle, and the tensors must then be on the device.

  // Results.
  std::int64_t elements, wrong;
  std::int64_t device_bytes;  ///< The GPU oracle's peak memory use.
};

namespace attnfuzz::oracle {
namespace {

class MeteredGpu final : public gpu::Machine {
 public:
  std::size_t most_held() const { return most_held_; }

  gpu::Memory allocate(std::size_t bytes) override {
    gpu::Memory memory = real_.allocate(bytes);
    held_ += bytes;
    most_held_ = std::max(most_held_, held_);
    return {memory.release(), [this, bytes, free = memory.get_deleter()](void* data) {
              held_ -= bytes;
              free(data);
            }};
  }
  void upload(void* target, const void* source, std::size_t bytes) override {
    real_.upload(target, source, bytes);
  }
  void download(void* target, const void* source, std::size_t bytes) override {
    real_.download(target, source, bytes);
  }
  void run(gpu::Kernel kernel, std::int64_t blocks, const gpu::Round& round) override {
    real_.run(kernel, blocks, round);
  }

 private:
  gpu::Machine& real_ = gpu::cuda_machine();
  std::size_t held_ = 0;
  std::size_t most_held_ = 0;
};

Tally judge_call(OracleCall& call) {
  const int size = call.head_size;
  const auto view = [&](const std::byte* data, std::int64_t heads) {
    return TensorView{data, Dtype::bf16, heads * size, size};
  };
  const RequestInputs request{call.tokens, call.tokens, view(call.q, call.q_heads),
                              view(call.k, call.kv_heads), view(call.v, call.kv_heads)};
  const RequestOutputs outputs{view(call.out, call.q_heads)};
  const RowRange rows{0, 0, call.tokens};
  const Problem problem{
      {{call.q_heads, call.kv_heads, size, size}, {.causal = true}}, {&request, 1}, {&rows, 1}};
  if (call.threads > 0) return judge(problem, {&outputs, 1}, {.threads = call.threads}).tally;
  MeteredGpu machine;
  const Tally tally = gpu::Oracle{machine}.count(problem, {&outputs, 1}).tally;
  call.device_bytes = static_cast<std::int64_t>(machine.most_held());
  return tally;
}

}  // namespace
}  // namespace attnfuzz::oracle

/// Returns 0 if there is a verdict. Otherwise it prints the reason and returns 1.
extern "C" [[gnu::visibility("default")]] int attnfuzz_bench_judge(OracleCall* call) {
  try {
    const attnfuzz::Tally tally = attnfuzz::oracle::judge_call(*call);
    call->elements = tally.judged + tally.not_judged;
    call->wrong = tally.wrong;
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
