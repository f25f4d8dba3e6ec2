// The last stage of both the CPU and the GPU oracle, which turns a row's sums into values with bounds.
#pragma once

#include <numbers>

#include "oracle/attention/bound/row_bound.hpp"
#include "oracle/attention/cpu/row_rule.hpp"

namespace attnfuzz::oracle {

/// The score error that marks a hidden key. A score of -inf cannot, since an infinite K gives that too.
inline constexpr double kHiddenKey = -1;

/// Weights below e to this power are set to zero, which keeps slow subnormals out of the product with V.
inline constexpr double kLowestExponent = -500;
static_assert(kLowestExponent < kNegligibleLogWeight);

struct WeighedRow {
  RowBound bound;
  bool has_keys = false;
  Element lse;
  double v_descale = 1;

  /// `value` is the sum over the keys of weight times v, and `spread` that of the weight's error times |v|.
  ATTNFUZZ_ANYWHERE Element output(double value, double spread) const {
    return has_keys ? bound.output(value * v_descale, spread * v_descale) : Element{};
  }
};

/// Every key and the sink must have been added to `bound`.
ATTNFUZZ_ANYWHERE WeighedRow weighed_row(const Conventions& conventions, const RowRule& rule,
                                         const Softmax& softmax, const RowBound& bound) {
  const bool has_keys = softmax.keys > 0;
  if (!has_keys && rule.sink == -kInfinity)
    return {bound, false, {conventions.empty_lse == EmptyLse::plus_infinity ? kInfinity : -kInfinity}};
  const double natural = softmax.max + softmax.log_sum + (has_keys ? rule.lse_shift : 0);
  return {bound, has_keys,
          bound.lse(conventions.lse_base == LseBase::two ? natural * std::numbers::log2e : natural),
          rule.descale.v};
}

}  // namespace attnfuzz::oracle
