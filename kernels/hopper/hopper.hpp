// The prefill kernel for sm_90. It has no CPU back end.
#pragma once

#include "attnfuzz/kernels/attention.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// Whether the current device runs it, and it has these options and is as exact as the other kernel on them.
/// Nothing about the batch decides this, so a request's bits do not depend on its company.
bool takes(const Arguments& args);

/// The arguments must have been checked, and have rows.
Status prefill(const Arguments& args);

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
