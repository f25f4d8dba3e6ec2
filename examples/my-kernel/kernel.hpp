// Attention over packed requests in bf16. It knows nothing of attnfuzz but the primitives header.
#pragma once

#include <attnfuzz/simt.hpp>
#include <cstdint>

namespace mine {

namespace simt = attnfuzz::simt;

inline constexpr int kHeadSize = 64;

/// [tokens, heads, kHeadSize], with strides in elements.
struct Tensor {
  simt::BFloat16* data;
  std::int64_t token_stride;
  std::int64_t head_stride;
};

struct Arguments {
  Tensor q, k, v, out;
  const std::int32_t* q_starts;  ///< [batch + 1]
  const std::int32_t* k_starts;  ///< [batch + 1]
  int batch;
  int total_q;
  int q_heads;
  int kv_heads;
  float scale;
  bool causal;
};

simt::LaunchResult attend(const Arguments& args, void* stream);

}  // namespace mine
