#include "harness/attention/cuda_values.hpp"

namespace attnfuzz {

std::optional<DenseTensor> generate_on_gpu(const Call& /*call*/, Tensor /*tensor*/,
                                           std::span<const RowId> /*tokens*/) {
  return std::nullopt;
}

void recover_gpu() {}

}  // namespace attnfuzz
