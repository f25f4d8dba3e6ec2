// Describes a 16-bit tensor to the unit that makes bulk copies.
#pragma once

#include <cudaTypedefs.h>

#include "../src/common.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

constexpr int kRun = 16;  ///< The keys in a run, which is one bulk copy and must lie on one page.

struct Source {
  CUtensorMap map;
  bool has_map;  ///< Without a tensor map, each line is copied separately with cp.async.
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

struct MapAxis {
  int size;
  int64_t stride;
  int box;  ///< The extent of one copy.
};

/// Builds a map whose boxes are 64 columns wide. The other axes are in the order of a box's lines.
inline Source source_of(const void* data, int columns, const MapAxis (&axes)[3]) {
  Source source{};
  if (data == nullptr || map_encoder() == nullptr) return source;
  cuuint64_t sizes[4] = {static_cast<cuuint64_t>(columns)};
  cuuint64_t stride_bytes[3];
  cuuint32_t box[4] = {64};
  for (int i = 0; i < 3; ++i) {
    const int64_t stride = axes[i].size > 1 ? axes[i].stride : 8;
    if (stride <= 0 || stride >= int64_t{1} << 39) return source;
    sizes[i + 1] = axes[i].size;
    stride_bytes[i] = 2 * stride;
    box[i + 1] = axes[i].box;
  }
  const cuuint32_t steps[] = {1, 1, 1, 1};
  source.has_map =
      map_encoder()(&source.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(data), sizes,
                    stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  return source;
}

/// Maps K or V by token, KV head and page, with a run in each box. The number of pages or tokens is unknown,
/// so the map declares the largest possible.
inline Source source_of_keys(const Arguments& args, const Input& tensor, int columns) {
  const int page_size = args.block_table.page_size;
  const bool paged = page_size != 0;
  if (page_size % kRun != 0) return {};
  return source_of(tensor.data, columns,
                   {{paged ? page_size : INT32_MAX, tensor.token_stride, kRun},
                    {args.kv_heads, tensor.head_stride, 1},
                    {paged ? INT32_MAX : 1, tensor.page_stride, 1}});
}

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
