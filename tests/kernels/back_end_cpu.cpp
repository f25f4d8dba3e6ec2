#include "probes.hpp"

namespace attnfuzz::kernels::testing {

const BackEnd& cpu_back_end() {
  static const BackEnd instance = [] {
    BackEnd back_end = back_end_with_kernels();
    back_end.allocate = [](std::size_t bytes) -> std::shared_ptr<void> {
      return {operator new(bytes), [](void* memory) { operator delete(memory); }};
    };
    back_end.copy = [](void* target, const void* source, std::size_t bytes) {
      std::memcpy(target, source, bytes);
    };
    back_end.capture = [](const std::function<void(void*)>& work) -> std::function<void()> {
      return [work] { work(nullptr); };
    };
    return back_end;
  }();
  return instance;
}

#ifndef ATTNFUZZ_TEST_CUDA
const BackEnd* cuda_back_end() { return nullptr; }
bool gpu_is_hopper() { return false; }
#endif

}  // namespace attnfuzz::kernels::testing
