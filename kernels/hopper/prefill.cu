// The entry point of the sm_90 prefill kernel, and the host code that launches it.
#include <cudaTypedefs.h>

#include "compute.hpp"
#include "hopper.hpp"
#include "schedule.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {
namespace {

/// This kernel computes tanh from an exponential, whose error grows with the cap, so it takes no larger cap.
constexpr float kLargestCap = 256;
/// The K and V to keep in L2 at once. This is a third of an H100's L2, since each half may hold its own copy.
constexpr int64_t kCachedBytes = 16 << 20;

template <class S>
SIMT_KERNEL(S::kThreads, 1)
void prefill_kernel(SIMT_CONSTANT(Parameters) parameters) {
  extern __shared__ __align__(1024) unsigned char aligned_shared_memory[];
  Shared<S>& shared = *reinterpret_cast<Shared<S>*>(aligned_shared_memory);
  const Arguments& args = parameters.call.args;
  const int warp = simt::shuffle(simt::thread_index() / kWarpSize, 0);
  const int lane = simt::thread_index() % kWarpSize;
  if (simt::thread_index() == 0) shared.set_up();
  simt::sync_block();
  if (warp < 4) {
    shrink_to<S::kLoaderRegisters>();
    if (warp == 0) {
      schedule(parameters, shared, lane);
    } else if (warp == 1) {
      load_queries(args, shared, lane);
    } else {
      KeyLoader<S>(parameters, warp == 3, lane).run(shared);
    }
  } else {
    grow_to<S::kComputeRegisters>();
    Warpgroup<S>(parameters, shared, warp - 4, lane).run();
  }
}

/// Returns 0 if there is no device.
int attribute_of_device(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  if (cudaGetDevice(&device) != cudaSuccess) return 0;
  return cudaDeviceGetAttribute(&value, attribute, device) == cudaSuccess ? value : 0;
}

/// Looks the function up through the runtime, so that the library need not link against the driver.
PFN_cuTensorMapEncodeTiled_v12000 map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

/// Builds a tensor map. The number of pages or tokens is unknown, so the map declares the largest possible.
Source source_of(const Arguments& args, const Input& tensor) {
  const int page_size = args.block_table.page_size;
  const bool paged = page_size != 0;
  const int64_t strides[] = {tensor.token_stride, args.kv_heads > 1 ? tensor.head_stride : 8,
                             paged ? tensor.page_stride : 8};
  Source source{};
  if (page_size % kRun != 0 || tensor.data == nullptr || map_encoder() == nullptr) return source;
  cuuint64_t stride_bytes[3];
  for (int axis = 0; axis < 3; ++axis) {
    if (strides[axis] <= 0 || strides[axis] >= int64_t{1} << 39) return source;
    stride_bytes[axis] = 2 * strides[axis];
  }
  const auto size = [](int count) { return static_cast<cuuint64_t>(count); };
  const cuuint64_t sizes[] = {size(args.qk_size), size(paged ? page_size : INT32_MAX), size(args.kv_heads),
                              size(paged ? INT32_MAX : 1)};
  const cuuint32_t box[] = {64, kRun, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  source.has_map =
      map_encoder()(&source.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(tensor.data), sizes,
                    stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  return source;
}

template <class S>
Status launch(const Arguments& args) {
  Parameters parameters{source_of(args, args.k), source_of(args, args.v), call_of(args, S::kRows)};
  const int64_t tiles = parameters.call.tiles();
  const auto blocks = lesser<int64_t>(tiles, attribute_of_device(cudaDevAttrMultiProcessorCount));
  if (parameters.call.slots_per_request != 0) {
    const int64_t head_bytes = 4 * greater<int64_t>(args.max_seqlen_k, 1) * args.qk_size;
    parameters.heads_together = static_cast<int>(divide_up(kCachedBytes, head_bytes));
  }
  if (args.softcap > 0)
    parameters.exp_gain = static_cast<float>(2 * kLog2E * args.softmax_scale / args.softcap);
  if (args.hopper && tiles > blocks && args.workspace != nullptr &&
      args.workspace_bytes >= sizeof *parameters.taken &&
      reinterpret_cast<std::uintptr_t>(args.workspace) % sizeof *parameters.taken == 0) {
    parameters.taken = static_cast<unsigned long long*>(args.workspace);
    const cudaError_t error = cudaMemsetAsync(parameters.taken, 0, sizeof *parameters.taken,
                                              static_cast<cudaStream_t>(args.stream));
    if (error != cudaSuccess) return {Status::Code::launch_failed, cudaGetErrorString(error)};
  }
  const simt::LaunchResult result =
      simt::launch(prefill_kernel<S>, {{blocks}, S::kThreads, sizeof(Shared<S>), args.stream}, parameters);
  return result.ok() ? Status{} : Status{Status::Code::launch_failed, result.error};
}

}  // namespace

bool takes(const Arguments& args) {
  const bool common_heads = args.qk_size == args.v_size && args.qk_size <= 128 && !is_fp8(kv_dtype_of(args));
  return !args.portable && common_heads && !has_descales(args) && args.tree_mask.data == nullptr &&
         args.softcap <= kLargestCap && attribute_of_device(cudaDevAttrComputeCapabilityMajor) == 9 &&
         attribute_of_device(cudaDevAttrComputeCapabilityMinor) == 0;
}

Status prefill(const Arguments& args) {
  const bool small = args.qk_size <= 64;
  if (args.dtype == Dtype::fp16)
    return small ? launch<Shape<simt::Half, 64>>(args) : launch<Shape<simt::Half, 128>>(args);
  return small ? launch<Shape<simt::BFloat16, 64>>(args) : launch<Shape<simt::BFloat16, 128>>(args);
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
