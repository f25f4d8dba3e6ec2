// The entry points of the kernels for sm_90, which have no CPU back end.
//
// Each takes arguments that have been checked and have at least one row. It launches nothing and returns no
// status unless the current device is sm_90, and the kernel supports the call as accurately as the portable
// one does.
#pragma once

#include "attnfuzz/kernels/backward.hpp"

#ifdef ATTNFUZZ_SIMT_CPU
namespace attnfuzz::kernels::inline on_cpu::detail {
#else
namespace attnfuzz::kernels::inline on_cuda::detail {
#endif

struct ListedCall;

namespace hopper {

#ifdef ATTNFUZZ_SIMT_CPU

inline std::optional<Status> prefill(const Arguments& /*args*/) { return {}; }
inline std::optional<Status> decode(const Arguments& /*args*/) { return {}; }
inline std::optional<Status> decode_latent(const Arguments& /*args*/) { return {}; }
inline std::optional<Status> serve_latent(const ListedCall& /*call*/) { return {}; }
inline std::optional<Status> backward_products(const BackwardArguments& /*args*/) { return {}; }

#else

/// The batch's lengths do not affect whether this takes a call, so a request's output bits do not depend on
/// the other requests.
std::optional<Status> prefill(const Arguments& args);

/// Runs the kernel of `prefill` with split-KV, and merges the splits.
std::optional<Status> decode(const Arguments& args);

/// These two run absorbed MLA, in which V is the first columns of K. The second takes lists of keys.
std::optional<Status> decode_latent(const Arguments& args);
std::optional<Status> serve_latent(const ListedCall& call);

/// Computes dK and dV, and adds to the sums for dQ. It follows `prepare_rows`.
std::optional<Status> backward_products(const BackwardArguments& arguments);

#endif

}  // namespace hopper
}  // namespace attnfuzz::kernels::detail
