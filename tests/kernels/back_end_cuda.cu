#include <stdexcept>

#include "probes.hpp"

namespace attnfuzz::kernels::testing {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

void copy(void* target, const void* source, std::size_t bytes) {
  check(cudaDeviceSynchronize());
  check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault));
  check(cudaDeviceSynchronize());
}

std::function<void()> capture(const std::function<void(void*)>& work) {
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamCreate(&stream));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  work(stream);
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));
  const std::shared_ptr<CUgraphExec_st> owner(executable, cudaGraphExecDestroy);
  return [owner] { check(cudaGraphLaunch(owner.get(), nullptr)); };
}

/// 0 without a GPU.
int major_version() {
  int major = 0;
  return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) == cudaSuccess ? major : 0;
}

}  // namespace

const BackEnd* cuda_back_end() {
  static const BackEnd instance = [] {
    BackEnd back_end = back_end_with_kernels();
    back_end.allocate = allocate;
    back_end.copy = copy;
    back_end.capture = capture;
    return back_end;
  }();
  return major_version() >= 8 ? &instance : nullptr;
}

bool gpu_is_hopper() { return major_version() == 9; }

}  // namespace attnfuzz::kernels::testing
