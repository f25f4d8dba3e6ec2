// This file takes the place of the sm_90 kernel in a build for other GPUs.
#include "../hopper/hopper.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

bool takes(const Arguments& /*args*/) { return false; }

Status prefill(const Arguments& /*args*/) {
  return {Status::Code::launch_failed, "this build has no sm_90 kernel"};
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
