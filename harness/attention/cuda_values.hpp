#pragma once

#include "harness/attention/logical.hpp"

namespace attnfuzz {

/// A Generator on the current GPU. It declines heads past 256, in a build without CUDA, and if the GPU has no
/// memory to spare.
bool generate_on_gpu(const Call& call, Tensor tensor, std::span<const RowId> tokens, DenseTensor& target);

/// After the harness's own work has failed on the GPU. Throws an Error if that has left it unusable, which
/// would otherwise pass for the subject's next crash.
void recover_gpu();

}  // namespace attnfuzz
