#pragma once

#include "harness/attention/logical.hpp"

namespace attnfuzz {

/// A Generator that runs on the current GPU. It returns false for a head size above 256, in a build without
/// CUDA, and if the GPU has no memory to spare.
bool generate_on_gpu(const Call& call, Tensor tensor, std::span<const RowId> tokens, DenseTensor& target);

/// Call this after the harness's own GPU work has failed. It throws an Error if the GPU is left unusable,
/// which would otherwise be reported as the subject's next crash.
void recover_gpu();

}  // namespace attnfuzz
