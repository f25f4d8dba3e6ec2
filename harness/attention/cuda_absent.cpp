#include "harness/attention/cuda_values.hpp"

namespace attnfuzz {

bool generate_on_gpu(const Call& /*call*/, Tensor /*tensor*/, std::span<const RowId> /*tokens*/,
                     DenseTensor& /*target*/) {
  return false;
}

void recover_gpu() {}

}  // namespace attnfuzz
