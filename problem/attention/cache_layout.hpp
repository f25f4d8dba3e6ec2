// The layouts of a paged KV cache that serving engines use. See docs/reference/case-format.md.
#pragma once

#include "problem/tensor/layout.hpp"

namespace attnfuzz {

/// Each is named for its axes, outermost first: Pages, Slots, Heads, Depth, and 2 for K and V in one buffer.
/// In `vllm_v0`, V is [P, H, D, S] and K is [P, H, D / x, S, x], with x columns in 16 bytes.
enum class CacheLayout { pshd, phsd, kv_pshd, p_kv_shd, p_kv_hsd, psh_kv_d, phs_kv_d, vllm_v0 };
constexpr auto names(CacheLayout) {
  return std::array{"PSHD", "PHSD", "2PSHD", "P2SHD", "P2HSD", "PSH2D", "PHS2D", "vllm_v0"};
}

constexpr bool is_fused(CacheLayout layout) {
  return layout >= CacheLayout::kv_pshd && layout <= CacheLayout::phs_kv_d;
}

/// Lists the axes, outermost first. K in `vllm_v0` differs from PHSD only inside each head.
inline std::vector<Axis> order_of(CacheLayout layout, bool of_v) {
  using enum Axis;
  switch (layout) {
    case CacheLayout::pshd: return {page, token, head, column};
    case CacheLayout::phsd: break;
    case CacheLayout::kv_pshd: return {kv, page, token, head, column};
    case CacheLayout::p_kv_shd: return {page, kv, token, head, column};
    case CacheLayout::p_kv_hsd: return {page, kv, head, token, column};
    case CacheLayout::psh_kv_d: return {page, token, head, kv, column};
    case CacheLayout::phs_kv_d: return {page, head, token, kv, column};
    case CacheLayout::vllm_v0:
      if (of_v) return {page, head, column, token};
  }
  return {page, head, token, column};
}

}  // namespace attnfuzz
