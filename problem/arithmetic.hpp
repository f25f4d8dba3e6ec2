// The coarser arithmetic that a subject may declare.
#pragma once

#include "support/enums.hpp"

namespace attnfuzz {

/// Extra rounding steps that a subject may declare. Each adds a term to the bound in docs/internals/bound.md.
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
  /// With narrow_partials, a partial result is rounded at most once in this many keys.
  int keys_per_partial = 16;

  bool operator==(const Arithmetic&) const = default;
};

}  // namespace attnfuzz
