// Describes K or V to the unit that makes bulk copies.
#pragma once

#include <cudaTypedefs.h>

#include "../src/common.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

constexpr int kRun = 16;  ///< The keys in a run, which is one bulk copy and must lie on one page.

struct Source {
  CUtensorMap map;
  bool has_map;  ///< Without a tensor map, each key is copied separately with cp.async.
};

/// Looks the function up through the runtime, so that the library need not link against the driver.
inline PFN_cuTensorMapEncodeTiled_v12000 map_encoder() {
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
inline Source source_of(const Arguments& args, const Input& tensor, int columns) {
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
  const cuuint64_t sizes[] = {size(columns), size(paged ? page_size : INT32_MAX), size(args.kv_heads),
                              size(paged ? INT32_MAX : 1)};
  const cuuint32_t box[] = {64, kRun, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  source.has_map =
      map_encoder()(&source.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(tensor.data), sizes,
                    stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  return source;
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
