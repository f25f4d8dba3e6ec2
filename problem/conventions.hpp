// How libraries differ in reporting a log-sum-exp.
#pragma once

#include "support/enums.hpp"

namespace attnfuzz {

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

struct Conventions {
  LseBase lse_base = LseBase::e;
  EmptyLse empty_lse = EmptyLse::minus_infinity;
  AlibiShift alibi_shift = AlibiShift::none;
  bool sinks_in_lse = true;  ///< If not, the log-sum-exp is that of the keys alone, as FlashMLA's is.

  bool operator==(const Conventions&) const = default;
};

}  // namespace attnfuzz
