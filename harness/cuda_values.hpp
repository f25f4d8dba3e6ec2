#pragma once

#include "harness/logical.hpp"

namespace attnfuzz {

/// A Generator on the current GPU. It declines in a build without CUDA, and if the GPU has no memory to
/// spare.
bool generate_on_gpu(const Call& call, Tensor tensor, std::span<const RowId> tokens, DenseTensor& target);

}  // namespace attnfuzz
