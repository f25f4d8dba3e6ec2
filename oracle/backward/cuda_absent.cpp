#include "oracle/backward/staging.hpp"
#include "support/error.hpp"

namespace attnfuzz::oracle::backward {

void run_on_gpu(StagedHead& /*staged*/) { throw Error("the GPU oracle needs a build with the CUDA Toolkit"); }

}  // namespace attnfuzz::oracle::backward
