#pragma once

#include "oracle/attention/gpu/machine.hpp"

namespace attnfuzz::oracle::test {

/// Runs the GPU oracle's own kernels on the CPU back end, in memory that starts as NaN.
gpu::Machine& emulated_gpu();

}  // namespace attnfuzz::oracle::test
