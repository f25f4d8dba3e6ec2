// What an attention call is meant to compute. docs/semantics.md gives the mathematics.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "problem/tensor/dtype.hpp"
#include "support/enums.hpp"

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

/// Where row i of a request stands among its keys: at kv_len - q_len + i, or at i. The causal mask, the
/// window, ALiBi and the temperature all follow from that position.
enum class Alignment { bottom_right, top_left };
constexpr auto names(Alignment) { return std::array{"bottom_right", "top_left"}; }

/// Mask and score options that hold for every request of a call. ALiBi slopes belong to a request.
struct Options {
  bool causal = false;
  Alignment alignment = Alignment::bottom_right;
  int window_left = -1;        ///< Keys seen before the row's own; negative is no limit.
  int window_right = -1;       ///< Keys seen after it; negative is no limit. A causal mask makes it 0.
  std::optional<float> scale;  ///< Unset is 1 / sqrt(qk_size).
  float softcap = 0;           ///< 0 is off.
  int temperature_len = 0;     ///< xAI's; 0 is off, and 1 is invalid.
  std::vector<float> sinks;    ///< One logit per query head, or none.
  int chunk = 0;               ///< A row sees only the keys of its own run of this many positions; 0 is off.

  bool operator==(const Options&) const = default;
};

enum class LseBase { e, two };
constexpr auto names(LseBase) { return std::array{"e", "2"}; }

/// The log-sum-exp of a row that has neither a key nor a sink.
enum class EmptyLse { minus_infinity, plus_infinity };
constexpr auto names(EmptyLse) { return std::array{"-inf", "+inf"}; }

/// The axes of a merge's log-sum-exps: [heads, tokens] or [tokens, heads].
enum class LseLayout { ht, th };
constexpr auto names(LseLayout) { return std::array{"ht", "th"}; }

/// Under a causal mask some kernels leave a constant of the row out of the ALiBi bias, which raises the
/// log-sum-exp by the slope times the row's position, kv_len - q_len, or the row's index. FlashAttention-2
/// uses the position, but only when the mask is open to the left and ends at the row's own key.
enum class AlibiShift { none, position, length_difference, row, position_without_window };
constexpr auto names(AlibiShift) {
  return std::array{"none", "position", "length_difference", "row", "position_without_window"};
}

/// How a library reports the log-sum-exp.
struct Conventions {
  LseBase lse_base = LseBase::e;
  EmptyLse empty_lse = EmptyLse::minus_infinity;
  AlibiShift alibi_shift = AlibiShift::none;

  bool operator==(const Conventions&) const = default;
};

/// A step beyond the plain arithmetic that a subject may declare. Each adds a term to the bound: see
/// docs/bound.md.
enum class Step {
  scaled_q,         ///< Q is scaled, then rounded to its own type.
  approx_tanh,      ///< The cap uses the hardware's tanh.approx.
  tf32,             ///< fp32 operands of both products are cut to TF32.
  narrow_partials,  ///< Partial results or the running output are kept in the output's 16-bit type.
  narrow_scores,    ///< Scores are stored in Q's type.
  flush_fp16,       ///< fp16 subnormals are flushed to zero.
  truncation,       ///< Weights and the output are rounded towards zero, as by AMD's default kernels.
  bf16_operands,    ///< fp32 operands of both products are rounded to bf16, as on a TPU.
  // These count only in a call whose K and V are FP8.
  descaled_kv,  ///< K and V are multiplied by their descales, then rounded to Q's 16-bit type.
  fp8_q,        ///< Q is rounded to K's type.
  fp8_weights,  ///< Weights are rounded to V's type, before they are normalised.
  fp8_sums,     ///< A product of two FP8 operands is summed with 13 fraction bits, as on Hopper.
};
constexpr auto names(Step) {
  return std::array{"scaled_q",      "approx_tanh", "tf32",        "narrow_partials",
                    "narrow_scores", "flush_fp16",  "truncation",  "bf16_operands",
                    "descaled_kv",   "fp8_q",       "fp8_weights", "fp8_sums"};
}
inline constexpr EnumSet<Step> kFp8Steps{Step::descaled_kv, Step::fp8_q, Step::fp8_weights, Step::fp8_sums};

struct Arithmetic {
  EnumSet<Step> steps;
  /// With narrow_partials: the fewest keys between two roundings of a partial result.
  int keys_per_partial = 16;

  bool operator==(const Arithmetic&) const = default;
};

/// All that the oracle needs besides the tensors, which carry their own types.
struct Semantics {
  Heads heads;
  Options options;
  Conventions conventions;
  Arithmetic arithmetic;
  Dtype out_dtype = Dtype::bf16;
};

}  // namespace attnfuzz
