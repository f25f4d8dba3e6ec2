// Finds out whether a library's device code can run on this GPU at all.
#pragma once

#include <string>
#include <vector>

namespace attnfuzz {

/// Returns the fat binaries that nvcc embedded in a shared library, one per source file, if there are any.
std::vector<std::string> fat_binaries_in(const std::string& library);

/// Throws an Error with CUDA's message if the list is not empty and the current GPU can load none of it.
void check_gpu_loads_any(const std::vector<std::string>& fat_binaries);

}  // namespace attnfuzz
