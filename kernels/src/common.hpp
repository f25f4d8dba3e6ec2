// Arithmetic, element access and launch helpers that every kernel uses.
#pragma once

#include <cmath>
#include <cstdint>

#include "attnfuzz/kernels/attention.hpp"
#include "attnfuzz/simt.hpp"
#include "attnfuzz/simt/fp8.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

using simt::kWarpSize;
using std::int64_t;
using std::uint32_t;

constexpr float kInfinity = INFINITY;

// These replace std::min, std::max and std::clamp, which are not device functions.
template <class T>
SIMT_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SIMT_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
SIMT_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
SIMT_HOST_DEVICE constexpr T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

SIMT_HOST_DEVICE constexpr bool is_fp8(Dtype dtype) { return dtype == Dtype::e4m3 || dtype == Dtype::e5m2; }

SIMT_HOST_DEVICE constexpr simt::Fp8 fp8_format(Dtype dtype) {
  return dtype == Dtype::e4m3 ? simt::Fp8::e4m3 : simt::Fp8::e5m2;
}

SIMT_HOST_DEVICE constexpr int bytes_of(Dtype dtype) {
  if (is_fp8(dtype)) return 1;
  return dtype == Dtype::fp32 ? 4 : 2;
}

inline Dtype q_dtype_of(const Arguments& args) { return args.q_dtype.value_or(args.dtype); }
inline Dtype kv_dtype_of(const Arguments& args) { return args.kv_dtype.value_or(args.dtype); }

inline bool has_descales(const Arguments& args) {
  return args.q_descale.data != nullptr || args.k_descale.data != nullptr || args.v_descale.data != nullptr;
}

SIMT_DEVICE float factor_of(const Descale& descale, int64_t request, int64_t kv_head) {
  if (descale.data == nullptr) return 1;
  return descale.data[request * descale.request_stride + kv_head * descale.head_stride];
}

template <class Void>
SIMT_DEVICE int64_t offset_of(const Tensor<Void>& tensor, int64_t token, int64_t head) {
  return token * tensor.token_stride + head * tensor.head_stride;
}

template <class Float>
SIMT_DEVICE Float& element_of(const Lse<Float>& lse, int64_t token, int64_t head) {
  return lse.data[token * lse.token_stride + head * lse.head_stride];
}

SIMT_DEVICE float load(Dtype dtype, const void* data, int64_t offset) {
  if (dtype == Dtype::fp16) return simt::to_float(static_cast<const simt::Half*>(data)[offset]);
  if (dtype == Dtype::bf16) return simt::to_float(static_cast<const simt::BFloat16*>(data)[offset]);
  return static_cast<const float*>(data)[offset];
}

/// Loads an element of Q, K or V, the only tensors that may be FP8. A false kMayBeFp8 skips that test.
template <bool kMayBeFp8 = true>
SIMT_DEVICE float load_input(Dtype dtype, const void* data, int64_t offset) {
  if (!kMayBeFp8 || !is_fp8(dtype)) return load(dtype, data, offset);
  return simt::to_float(fp8_format(dtype), static_cast<const std::uint8_t*>(data)[offset]);
}

SIMT_DEVICE void store(Dtype dtype, void* data, int64_t offset, float value) {
  if (dtype == Dtype::fp16) {
    static_cast<simt::Half*>(data)[offset] = simt::from_float<simt::Half>(value);
  } else if (dtype == Dtype::bf16) {
    static_cast<simt::BFloat16*>(data)[offset] = simt::from_float<simt::BFloat16>(value);
  } else {
    static_cast<float*>(data)[offset] = value;
  }
}

struct Blocks {
  int64_t count;
  int threads;
  std::size_t shared_bytes;
  bool start_early = false;  ///< See simt::Launch.
};

/// Launches `kernel(parameters, first_block)`, several times if the blocks exceed the limit on a grid's size.
template <class Kernel, class Parameters>
Status launch_blocks(Kernel kernel, const Blocks& blocks, void* stream, const Parameters& parameters) {
  const auto limit = greater<int64_t>(simt::grid_limit().x, 1);
  for (int64_t first = 0; first < blocks.count; first += limit) {
    const simt::Launch shape{{lesser(limit, blocks.count - first)},
                             blocks.threads,
                             blocks.shared_bytes,
                             stream,
                             blocks.start_early};
    const simt::LaunchResult result = simt::launch(kernel, shape, parameters, first);
    if (!result.ok()) return {Status::Code::launch_failed, result.error};
  }
  return {};
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
