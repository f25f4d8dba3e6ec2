// What the host needs to know about the current GPU.
#pragma once

#include "../src/common.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// Returns 0 if there is no device.
inline int attribute_of_device(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  if (cudaGetDevice(&device) != cudaSuccess) return 0;
  return cudaDeviceGetAttribute(&value, attribute, device) == cudaSuccess ? value : 0;
}

inline int multiprocessors() { return attribute_of_device(cudaDevAttrMultiProcessorCount); }

/// Whether the device is sm_90, and the caller allows the kernels for it.
inline bool may_run(const Arguments& args) {
  return !args.portable && attribute_of_device(cudaDevAttrComputeCapabilityMajor) == 9 &&
         attribute_of_device(cudaDevAttrComputeCapabilityMinor) == 0;
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
