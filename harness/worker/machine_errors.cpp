#include "harness/worker/machine_errors.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "support/error.hpp"

namespace attnfuzz {
namespace {

/// A library may pass on CUDA's message, the name of the runtime's or the driver's error, or only its number.
/// `signs` are lower-case substrings to search for, and empty ones are ignored.
struct MachineError {
  const char* advice;
  std::array<std::string_view, 12> signs;
  std::array<int, 4> codes;
};

constexpr MachineError kBusyGpu{
    "the GPU is busy or in exclusive mode, and attnfuzz opens it from several processes. Set its compute "
    "mode to Default (nvidia-smi -c DEFAULT), choose another with CUDA_VISIBLE_DEVICES, or give --device cpu",
    {"busy or unavailable", "cudaerrordevicesunavailable", "cuda_error_device_unavailable",
     "exclusive-thread device already in use", "cudaerrordevicealreadyinuse",
     "cuda_error_context_already_in_use"},
    {46, 216}};

constexpr std::array kMachineErrors{
    MachineError{"the subject has no code for this GPU. Build it for this GPU's architecture "
                 "(CMAKE_CUDA_ARCHITECTURES, TORCH_CUDA_ARCH_LIST), or install a build that has it",
                 {"no kernel image is available", "cudaerrornokernelimagefordevice",
                  "cuda_error_no_binary_for_gpu", "device kernel image is invalid",
                  "cudaerrorinvalidkernelimage", "cuda_error_invalid_image", "cublas_status_arch_mismatch"},
                 {209, 200}},
    MachineError{
        "the subject's PTX is newer than this driver can compile. Update the driver, or build machine code "
        "for this GPU's architecture, or use an older CUDA Toolkit",
        {"ptx was compiled with an unsupported toolchain", "cudaerrorunsupportedptxversion",
         "cuda_error_unsupported_ptx_version"},
        {222}},
    MachineError{
        "the PTX compiler on this machine is missing, switched off, or too old for this code or GPU. Install "
        "a newer CUDA Toolkit or driver, or build machine code for this GPU's architecture",
        {"unsupported .version", "is not defined for option 'gpu-name'", "ptxas does not support cc",
         "ptx jit compiler library not found", "cudaerrorjitcompilernotfound",
         "cuda_error_jit_compiler_not_found", "ptx jit compilation was disabled",
         "cudaerrorjitcompilationdisabled", "cuda_error_jit_compilation_disabled"},
        {221, 223}},
    MachineError{
        "the NVIDIA driver is too old for this CUDA runtime, or does not match it. Update the driver, or use "
        "a build for the CUDA version that nvidia-smi shows",
        {"driver version is insufficient", "cudaerrorinsufficientdriver", "driver on your system is too old",
         "not supported in the installed cuda driver", "cudaerrorcallrequiresnewerdriver",
         "cuda_error_call_requires_newer_driver", "unsupported display driver / cuda driver combination",
         "cudaerrorsystemdrivermismatch", "cuda_error_system_driver_mismatch",
         "forward compatibility was attempted on non supported hw", "cudaerrorcompatnotsupportedondevice",
         "cuda_error_compat_not_supported_on_device"},
        {35, 36, 803, 804}},
    kBusyGpu,
    MachineError{
        "this machine lacks a library or a GPU that the subject needs. Install it, or run on a machine "
        "that has it",
        {"cudnn is not detected", "this pytorch has no ", "no cuda-capable device is detected",
         "cudaerrornodevice", "cuda_error_no_device", "found no nvidia driver",
         "cuda driver is a stub library"},
        {34, 100}},
    MachineError{
        "the GPU reported a hardware fault. Run on another GPU, and have this one checked",
        {"uncorrectable ecc error", "cudaerroreccuncorrectable", "cuda_error_ecc_uncorrectable",
         "uncorrectable nvlink error", "cudaerrornvlinkuncorrectable", "cuda_error_nvlink_uncorrectable"},
        {214, 220}}};

/// Returns the number in a line such as "cuda error 209" or "cuda error code: 209", or 0 if it has none.
int cuda_code_in(std::string_view line) {
  for (const std::string_view lead : {"cuda error", "cudaerror_t", "cudaerror", "curesult"}) {
    const std::size_t at = line.find(lead);
    if (at == std::string_view::npos) continue;
    std::string_view rest = line.substr(at + lead.size());
    if (rest.starts_with(" code")) rest.remove_prefix(5);
    rest.remove_prefix(std::min(rest.find_first_not_of(" :=(#"), rest.size()));
    int code = 0;
    if (std::from_chars(rest.data(), rest.data() + rest.size(), code).ec == std::errc()) return code;
  }
  return 0;
}

/// Returns the first line of the text that shows this error.
std::optional<std::string_view> line_showing(const MachineError& error, std::string_view words) {
  while (!words.empty()) {
    const std::string_view line = words.substr(0, words.find('\n'));
    words.remove_prefix(std::min(line.size() + 1, words.size()));
    std::string lower(line);
    for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    const int code = cuda_code_in(lower);
    const auto is_there = [&](std::string_view sign) {
      return !sign.empty() && lower.find(sign) != std::string::npos;
    };
    if (std::ranges::any_of(error.signs, is_there) ||
        (code != 0 && std::ranges::count(error.codes, code) > 0))
      return line;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> machine_error_advice(std::string_view words) {
  for (const MachineError& error : kMachineErrors) {
    if (const auto line = line_showing(error, words))
      return fmt::format("{}\nThe error was: {}", error.advice, line->substr(0, 400));
  }
  return std::nullopt;
}

bool tells_of_busy_gpu(std::string_view words) { return line_showing(kBusyGpu, words).has_value(); }

std::optional<std::string> too_old_for_bundled_kernels(std::string_view gpu) {
  constexpr std::string_view kMark = "(sm_";
  constexpr int kOldest = 80;
  const std::size_t at = gpu.rfind(kMark);
  int capability = kOldest;
  if (at != std::string_view::npos)
    std::from_chars(gpu.data() + at + kMark.size(), gpu.data() + gpu.size(), capability);
  if (capability >= kOldest) return std::nullopt;
  return fmt::format("the bundled kernels need sm_{} or later, and this GPU is a {}", kOldest, gpu);
}

void fail_with_advice(const std::string& message) {
  throw Error(machine_error_advice(message).value_or(message));
}

}  // namespace attnfuzz
