// This file takes the place of the sm_90 kernels in a build for other GPUs.
#include "../hopper/hopper.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

std::optional<Status> prefill(const Arguments& /*args*/) { return {}; }
std::optional<Status> decode(const Arguments& /*args*/) { return {}; }
std::optional<Status> decode_latent(const Arguments& /*args*/) { return {}; }
std::optional<Status> serve_latent(const ListedCall& /*call*/) { return {}; }
std::optional<Status> backward_products(const BackwardArguments& /*args*/) { return {}; }

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
