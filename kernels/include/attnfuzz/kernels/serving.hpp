// Attention with lists of keys, scaled caches, and a fused rotary and cache write. See
// docs/internals/kernels.md.
#pragma once

#include "attention.hpp"

namespace attnfuzz::kernels {

/// K and V hold codes, and their strides count bytes. docs/reference/scaled-caches.md defines the values.
struct Scaling {
  enum class Code { int8, e4m3, e2m1, uint4 };
  enum class Scale { fp32, fp16, e4m3, e8m0 };
  enum class Place { apart, interleaved, after_codes, before_each_block, page_end };

  bool is_on = false;
  Code code = Code::int8;
  int block = 0;  ///< 0 gives a whole row one scale.
  Scale scale = Scale::fp32;
  Place place = Place::apart;
  int wide_columns = 0;
  bool powers_of_two = false;  ///< New rows get only such scales.
  bool is_v_in_k = false;      ///< V's rows are K's, of which only the first v_size columns count.
  Input k_scales;              ///< For `apart` and `interleaved`. Their strides count scales.
  Input v_scales;
};

/// List i of request b starts at indices[(b * lists_per_request + i) * width], or at indices[token * width]
/// if `lists_per_request` is 0. An entry that names no key is skipped.
struct KeyLists {
  const std::int32_t* indices = nullptr;  ///< Null gives each row all its keys.
  const std::int32_t* lengths = nullptr;  ///< One for each list, optional.
  int width = 0;
  int lists_per_request = 0;
  /// With blocks, an entry is a block's index in its request. Otherwise it is page * page_size + slot, or an
  /// index along K's token axis. Slots of pages have no positions, so they allow no causal mask or window.
  int block_rows = 1;
  int block_keys = 1;
  std::int64_t slots = 0;  ///< The number of slots in a pool of pages.
};

struct Rotary {
  const void* cos = nullptr;  ///< [positions, size / 2], contiguous and of the call's type. Null is off.
  const void* sin = nullptr;
  int size = 0;
  bool interleaved = false;
};

struct ServingArguments {
  /// ALiBi, the temperature, tree masks and grouped columns of K are refused.
  Arguments attention;
  /// Each request has its own entry on a first axis of every tensor, whose stride is `page_stride`.
  /// cu_seqlens_q still gives the numbers of rows, and seqused_k those of keys.
  bool is_dense = false;
  std::int64_t lse_request_stride = 0;
  bool sinks_in_lse = true;
  Lse<float> max_logits;  ///< Optional, and only for packed rows.

  KeyLists lists;
  Scaling scaling;

  /// If present, each request's last keys and values, which are first written to the cache. They have the
  /// call's type, or K's if the cache is FP8 without scales.
  Input k_new;
  Input v_new;
  Rotary rotary;                                  ///< It needs new keys, and a cache of the call's type.
  const std::int32_t* cache_batch_idx = nullptr;  ///< [batch], for a dense cache.
  const std::int32_t* cache_leftpad = nullptr;    ///< [batch], likewise. seqused_k does not count it.
};

#ifdef ATTNFUZZ_SIMT_CPU
inline namespace on_cpu {
#else
inline namespace on_cuda {
#endif

/// A readable, slow kernel. It accepts any types and strides, and heads up to 576 for QK and 512 for V.
/// On sm_90, unless `portable` is set, absorbed MLA with lists of keys runs on the tensor cores instead.
[[nodiscard]] Status serve(const ServingArguments& arguments);

}  // inline namespace
}  // namespace attnfuzz::kernels
