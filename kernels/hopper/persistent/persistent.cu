// The persistent kernel for heads of up to 256, and the host code that launches it.
#include "../hopper.hpp"
#include "compute.hpp"
#include "loaders.hpp"
#include "schedule.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {
namespace persistent {
namespace {

/// The K and V to keep in L2 at once. This is a third of an H100's L2, since each half may hold its own copy.
constexpr int64_t kCachedBytes = 16 << 20;

template <class S>
SIMT_KERNEL(S::kThreads, 1)
void persistent_kernel(SIMT_CONSTANT(Parameters) parameters, int64_t /*first_block*/) {
  auto& shared = aligned_shared<Shared<S>>();
  const int warp = warp_index();
  const int lane = simt::thread_index() % kWarpSize;
  if (simt::thread_index() == 0) shared.set_up();
  simt::sync_block();
  if (warp < 4) {
    shrink_to<S::kLoaderRegisters>();
    if (warp == 0) {
      schedule(parameters, shared, lane);
    } else if (warp == 1) {
      load_queries(parameters.call, shared, lane);
    } else {
      KeyLoader<S>(parameters, warp == 3, lane).run(shared);
    }
  } else {
    grow_to<S::kComputeRegisters>();
    Warpgroup<S>(parameters, shared, warp - 4, lane).run();
  }
}

/// Unlike cudaMemsetAsync, this lets the launches before and after it overlap.
SIMT_KERNEL(1, 1)
void clear_counter(unsigned long long* counter, int64_t /*first_block*/) {
  simt::wait_for_previous_kernel();
  simt::let_next_kernel_start();
  *counter = 0;
}

/// Returns a place for the counter in the workspace, after any partial results, or null if there is no room.
unsigned long long* counter_in_workspace(const Job& job) {
  const Arguments& args = job.call.args;
  const std::size_t used = job.splits.merged ? bytes_of_partials(args, job.splits) : 0;
  constexpr std::size_t kSize = sizeof(unsigned long long);
  if (args.workspace == nullptr || args.workspace_bytes < used + kSize ||
      reinterpret_cast<std::uintptr_t>(args.workspace) % kSize != 0)
    return nullptr;
  return static_cast<unsigned long long*>(args.workspace) + used / kSize;
}

template <class S>
Status launch_in_shape(const Arguments& args, bool splits_keys) {
  const Call call = call_of(args, S::kRows);
  const Splits splits =
      splits_keys ? choose_splits_for_blocks(args, call.tiles(), multiprocessors()) : kUnsplit;
  Parameters parameters{job_of(call, splits), source_of_keys(args, args.k, args.qk_size),
                        source_of_keys(args, args.v, args.v_size)};
  const int64_t head_bytes = 2 * greater<int64_t>(args.max_seqlen_k, 1) * (args.qk_size + args.v_size);
  parameters.heads_together = static_cast<int>(divide_up(kCachedBytes, head_bytes));
  parameters.reads_keys_once = call.slots_per_request == 1;
  const int64_t pieces = call.tiles() * splits.count;
  const auto blocks = lesser<int64_t>(pieces, multiprocessors());
  if ((args.hopper || splits_keys) && pieces > blocks) parameters.taken = counter_in_workspace(parameters);
  if (parameters.taken != nullptr) {
    Status status =
        launch_blocks(clear_counter, {1, 1, 0, /*start_early=*/true}, args.stream, parameters.taken);
    if (!status.ok()) return status;
  }
  return merged(parameters, launch_blocks(persistent_kernel<S>,
                                          {blocks, S::kThreads, sizeof(Shared<S>), /*start_early=*/true},
                                          args.stream, parameters));
}

int larger_head(const Arguments& args) { return greater(args.qk_size, args.v_size); }

template <class Element>
Status launch_in_type(const Arguments& args, bool splits_keys) {
  if (larger_head(args) <= 64) return launch_in_shape<Shape<Element, 64>>(args, splits_keys);
  if (larger_head(args) <= 128) return launch_in_shape<Shape<Element, 128>>(args, splits_keys);
  return launch_in_shape<Shape<Element, 256>>(args, splits_keys);
}

std::optional<Status> launch(const Arguments& args, bool splits_keys) {
  if (larger_head(args) > 256 || is_fp8(kv_dtype_of(args)) || !supports_options(args) || !may_run(args))
    return {};
  return args.dtype == Dtype::fp16 ? launch_in_type<simt::Half>(args, splits_keys)
                                   : launch_in_type<simt::BFloat16>(args, splits_keys);
}

}  // namespace
}  // namespace persistent

std::optional<Status> prefill(const Arguments& args) { return persistent::launch(args, false); }

std::optional<Status> decode(const Arguments& args) { return persistent::launch(args, true); }

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
