// Recognises failures that come from the machine, its driver or the build, and say nothing about a kernel.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace attnfuzz {

/// Searches an error message or a process's output for such a failure. If it finds one, it returns what is
/// wrong and what to do, followed by the line that showed it.
std::optional<std::string> machine_error_advice(std::string_view words);

/// Whether the text says that the GPU exists, but that another process has exclusive use of it.
bool tells_of_busy_gpu(std::string_view words);

/// Says why the bundled kernels cannot run on this GPU, if they cannot. The name comes from probe_gpu().
std::optional<std::string> too_old_for_bundled_kernels(std::string_view gpu);

/// Throws an Error with the advice for the message, or with the message itself if there is none.
[[noreturn]] void fail_with_advice(const std::string& message);

}  // namespace attnfuzz
