// The end of a row's way through the fp64 oracles, on either processor.
#pragma once

#include <numbers>

#include "oracle/attention/bound/row_bound.hpp"
#include "oracle/attention/cpu/row_rule.hpp"

namespace attnfuzz::oracle {

/// Stands for the score error of a key that a row does not see, since an infinite K can give the same score.
inline constexpr double kHiddenKey = -1;

/// Well below a negligible weight. Dropping what is lower keeps slow subnormal numbers out of the second
/// product.
inline constexpr double kLowestExponent = -500;
static_assert(kLowestExponent < kNegligibleLogWeight);

struct WeighedRow {
  RowBound bound;
  bool has_keys = false;
  Element lse;
  double v_descale = 1;

  /// Takes the sums over the keys of weight times v, and of the weight's error times |v|.
  ATTNFUZZ_ANYWHERE Element output(double value, double spread) const {
    return has_keys ? bound.output(value * v_descale, spread * v_descale) : Element{};
  }
};

/// `bound` must have had every key and the sink.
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
