// What an attention call is meant to compute. docs/reference/semantics.md gives the mathematics.
#pragma once

#include "problem/arithmetic.hpp"
#include "problem/attention/options.hpp"
#include "problem/conventions.hpp"
#include "problem/tensor/dtype.hpp"

#include <optional>

namespace attnfuzz {

struct Heads {
  int q = 1;
  int kv = 1;
  int qk_size = 64;
  int v_size = 64;

  constexpr int group() const { return q / kv; }
  bool operator==(const Heads&) const = default;
};

// The two shapes of DeepSeek's multi-head latent attention. In the absorbed one, V is K's first columns.
inline constexpr Heads kMlaHeads{.qk_size = 192, .v_size = 128};
inline constexpr Heads kAbsorbedHeads{.qk_size = 576, .v_size = 512};

constexpr bool have_same_sizes(const Heads& a, const Heads& b) {
  return a.qk_size == b.qk_size && a.v_size == b.v_size;
}

/// What the bound must know of a V whose values are codes times scales.
struct ScaledV {
  /// The least scale that a kernel can fold into a weight, or 1 if none is smaller.
  float least_scale = 1;
  float largest_value = 0;
};

/// All that the oracle needs besides the tensors, which carry their own types.
struct Semantics {
  Heads heads;
  Options options;
  Conventions conventions;
  Arithmetic arithmetic;
  Dtype out_dtype = Dtype::bf16;
  /// Set if K and V are dequantised values in fp32. A kernel then computes on them in Q's type.
  std::optional<ScaledV> scaled;
  bool is_q_rotated = false;  ///< Q is the rounded result of a rotation that a kernel computes itself.
};

}  // namespace attnfuzz
