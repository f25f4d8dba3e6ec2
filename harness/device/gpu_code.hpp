// Finds out whether a library's device code can run on this GPU at all.
#pragma once

#include <string>
#include <vector>

namespace attnfuzz {

/// The fat binaries that nvcc embedded in a shared library, one for each source file. Any other file has
/// none.
std::vector<std::string> fat_binaries_in(const std::string& library);

/// Throws an Error with CUDA's words if there are some, and the current GPU can load none of them.
void check_gpu_loads_any(const std::vector<std::string>& fat_binaries);

}  // namespace attnfuzz
