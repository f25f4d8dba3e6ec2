// A worker tells the errors of the machine from the faults of a kernel.
#include <gmock/gmock.h>

#include "harness/worker/machine_errors.hpp"
#include "harness/worker/sanitizer.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

using ::testing::HasSubstr;
using ::testing::Optional;

TEST(MachineError, IsKnownByItsMessageItsNameOrItsNumber) {
  for (const auto& [words, advice] :
       {std::pair{"AcceleratorError: CUDA error: no kernel image is available for execution on the device",
                  "has no code for this GPU"},
        {"launch: cudaErrorNoKernelImageForDevice", "has no code for this GPU"},
        {"first line\nCUDA error code: 209", "has no code for this GPU"},
        {"RuntimeError: Triton Error [CUDA]: device kernel image is invalid", "has no code for this GPU"},
        {"the provided PTX was compiled with an unsupported toolchain.", "Update the driver"},
        {"INTERNAL: Failed to load PTX text as a module: CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "newer than"},
        {"ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'", "PTX compiler"},
        {"CUDA driver version is insufficient for CUDA runtime version", "driver is too old"},
        {"The NVIDIA driver on your system is too old (found version 11040)", "driver is too old"},
        {"CUDA-capable device(s) is/are busy or unavailable", "exclusive mode"},
        {"RuntimeError: cuDNN is not detected.", "lacks a library"},
        {"uncorrectable ECC error encountered", "hardware fault"}})
    EXPECT_THAT(machine_error_advice(words), Optional(HasSubstr(advice))) << words;
  for (const char* words : {"CUDA error: an illegal memory access was encountered", "CUDA error 700",
                            "CUDA error: invalid configuration argument", "row 209, head 35: got 46",
                            "too many resources requested for launch", "a PTX JIT compilation failed"})
    EXPECT_EQ(machine_error_advice(words), std::nullopt) << words;
}

TEST(MachineError, TheBundledKernelsNeedAmpere) {
  EXPECT_THAT(too_old_for_bundled_kernels("Tesla T4 (sm_75)"), Optional(HasSubstr("need sm_80 or later")));
  for (const char* gpu : {"NVIDIA A100 (sm_80)", "NVIDIA B200 (sm_100)", "NVIDIA GeForce RTX 5090 (sm_120)"})
    EXPECT_EQ(too_old_for_bundled_kernels(gpu), std::nullopt);
}

TEST(MachineError, ASanitizersOwnErrorIsNoReportOnTheKernel) {
  const auto report_of = [](const std::string& line) {
    return sanitizer_report("========= COMPUTE-SANITIZER\n========= " + line + "\n=========\n");
  };
  for (const char* line : {"Error: Device not supported. Please refer to the documentation",
                           "Internal Sanitizer Error: an uncaught error occurred",
                           "Error: Target application terminated before first instrumented API call"})
    EXPECT_THROW(report_of(line), Error) << line;
  for (const char* line :
       {"Invalid __global__ read of size 4 bytes", "Error: Race reported between Write access",
        "Warning: Race reported between Read access", "Barrier error detected."})
    EXPECT_THAT(report_of(line), Optional(std::string(line)));
  EXPECT_EQ(report_of("Error: process didn't terminate successfully"), std::nullopt);
}

}  // namespace
}  // namespace attnfuzz
