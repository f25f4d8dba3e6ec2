#include "oracle/attention/gpu/machine.hpp"
#include "support/error.hpp"

namespace attnfuzz::oracle::gpu {

Machine& cuda_machine() { throw Error("the GPU oracle needs a build with the CUDA Toolkit"); }

}  // namespace attnfuzz::oracle::gpu
