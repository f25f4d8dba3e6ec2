// How far a right kernel's scores can be from the exact ones: "Scores" in docs/bound.md.
#pragma once

#include <algorithm>
#include <cmath>

#include "oracle/answer.hpp"
#include "oracle/inputs.hpp"
#include "oracle/magnitudes.hpp"
#include "oracle/rounding.hpp"

namespace attnfuzz::oracle {

/// What an oracle has worked out about a row before it looks at the keys.
struct RowFacts {
  Magnitudes q;
  double scale = 1;
  double temperature = 1;  ///< The factor on the row's scores.
  double slope = 0;
};

/// The largest ALiBi bias in any of the forms that kernels add.
inline double largest_bias(const RequestInputs& request, double slope) {
  return std::abs(slope) * static_cast<double>(std::max(request.q_len, request.kv_len));
}

class ScoreBound {
 public:
  ScoreBound(const Semantics& semantics, const RequestInputs& request, const RowFacts& row);

  /// `abs_dot` is the sum of |q·k| over the columns, and `capped` the score after scale and cap. Infinite if
  /// a right kernel could overflow or an operand is not finite.
  double error(double dot, double abs_dot, double capped, const Magnitudes& k) const {
    if (cap_ <= 0) return uncapped_error(dot, abs_dot, capped, k);
    if (!is_in_range(abs_dot, k)) return kInfinity;
    return finish(through_cap(dot, capped, product_error(dot, abs_dot, k)), capped);
  }

  /// The same for a call without a cap. It has no branch, so it vectorises.
  double uncapped_error(double dot, double abs_dot, double score, const Magnitudes& k) const {
    const double error = finish(product_error(dot, abs_dot, k), score);
    return is_in_range(abs_dot, k) ? error : kInfinity;
  }

  /// What adding a finite entry of the dense mask to `score` costs.
  double bias_error(double score, double bias) const {
    if (bias == 0) return 0;
    if (!(bias < std::min(bias_limit_, quotient_limit_))) return kInfinity;
    return std::abs(bias) * per_bias_ + std::abs(score) * per_biased_ + with_bias_ +
           (-bias < quotient_limit_ ? 0 : kLostKey);
  }

 private:
  /// A score error that leaves less of a weight than fp64 can tell from none.
  static constexpr double kLostKey = 40;

  void add_product(const Semantics& semantics, const RequestInputs& request, const RowFacts& row);
  void add_options(const Semantics& semantics, const RequestInputs& request, const RowFacts& row);
  void set_limits(const Semantics& semantics, const RequestInputs& request, const RowFacts& row);

  bool is_in_range(double abs_dot, const Magnitudes& k) const {
    const bool sum_fits = abs_dot < abs_dot_limit_;
    const bool key_fits = k.largest < k_limit_;
    return sum_fits && key_fits;
  }

  double product_error(double dot, double abs_dot, const Magnitudes& k) const {
    const double roundings =
        std::min(std::max(3.0 * std::min(q_nonzero_, k.nonzero) - 2, 0.0), dense_roundings_);
    return abs_dot * (roundings * per_rounding_ + per_abs_dot_) + std::abs(dot) * per_dot_ +
           k.largest * per_k_largest_ + k.subnormal * per_k_subnormal_ + before_cap_;
  }

  double finish(double error, double capped) const {
    return error * per_error_ + std::abs(capped) * per_capped_ + after_cap_;
  }

  /// tanh moves most when its argument moves towards zero. A small move needs no second tanh, since the slope
  /// grows by at most e^(2·move).
  double through_cap(double dot, double capped, double error) const {
    const double move = error / cap_;
    const double tanh = std::abs(capped) / cap_;
    if (move < 0x1p-6) return error * (1 - tanh * tanh) * (1 + 3 * move);
    return cap_ * (tanh - std::tanh(std::abs(dot) * scale_ / cap_ - move));
  }

  double scale_;
  double cap_;
  int q_nonzero_;
  double dense_roundings_;
  double per_rounding_;
  double per_abs_dot_ = 0;
  double per_dot_ = 0;
  double per_k_largest_ = 0;
  double per_k_subnormal_ = 0;
  double before_cap_ = 0;
  double per_error_ = 0;
  double per_capped_ = 0;
  double after_cap_ = 0;
  double per_bias_ = 0;
  double per_biased_ = 0;
  double with_bias_ = 0;
  double bias_limit_ = 0;
  double quotient_limit_ = 0;  ///< A bias this large may overflow when it is divided by the scale.
  double abs_dot_limit_ = 0;
  double k_limit_ = 0;
};

}  // namespace attnfuzz::oracle
