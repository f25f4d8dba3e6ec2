#pragma once

#include "harness/attention/logical.hpp"

namespace attnfuzz {

/// A Generator that runs on the current GPU, and leaves a large tensor there. It returns nothing for a head
/// size above 256, in a build without CUDA, and if the GPU has no memory to spare.
std::optional<DenseTensor> generate_on_gpu(const Call& call, Tensor tensor, std::span<const RowId> tokens);

/// Call this after the harness's own GPU work has failed. It throws an Error if the GPU is left unusable,
/// which would otherwise be reported as the subject's next crash.
void recover_gpu();

}  // namespace attnfuzz
