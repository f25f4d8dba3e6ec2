#include "harness/device/device.hpp"
#include "harness/device/gpu_code.hpp"
#include "support/error.hpp"

namespace attnfuzz {

std::unique_ptr<Device> open_cuda() {
  throw Error(
      "this attnfuzz was built without CUDA; to build it for a GPU, install the CUDA Toolkit and, on a "
      "machine without that GPU, set CUDAARCHS");
}

void check_gpu_loads_any(const std::vector<std::string>& /*fat_binaries*/) {}

}  // namespace attnfuzz
