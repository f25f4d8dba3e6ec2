// Recognises failures that come from the machine, its driver or the build, and say nothing about a kernel.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace attnfuzz {

/// If `words` (an error message, or what a process printed) tell of such trouble, returns a sentence on what
/// is wrong and what to do, followed by the line that showed it.
std::optional<std::string> machine_error_advice(std::string_view words);

/// Whether the words say that the GPU is there, but that another process has it to itself.
bool tells_of_busy_gpu(std::string_view words);

/// For a GPU's name as gpu_name() gives it: why the bundled kernels cannot run on it, if they cannot.
std::optional<std::string> too_old_for_bundled_kernels(std::string_view gpu);

}  // namespace attnfuzz
