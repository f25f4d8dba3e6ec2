// The prefill kernel for sm_90. It has no CPU back end.
#pragma once

#include "attnfuzz/kernels/attention.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// Whether the current device is sm_90, and this kernel supports the options as accurately as the portable
/// one. The batch's lengths play no part, so a request's output bits do not depend on the other requests.
bool takes(const Arguments& args);

/// The arguments must have been checked, and must have at least one row.
Status prefill(const Arguments& args);

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
