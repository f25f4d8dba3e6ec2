// The ways in which kernels merge one row in fp32, and their mistakes as switches.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace attnfuzz::faulty {

enum class MergeForm {
  normalised,   ///< Subtracts the maximum, and divides each weight by their sum.
  through_lse,  ///< Takes the weights from the merged log-sum-exp.
  rebased,      ///< The same in base 2, with fused multiply-adds, and a division to get back.
  sigmoid,      ///< Moves from a towards b, as ring attention does.
};

enum class MergeMistake {
  none,
  plus_infinity_not_empty,
  both_empty_nan,
  weights_swapped,
  no_maximum,
  empty_output_read,
  lse_is_maximum,
  narrow_weights,
};

class MergeModel {
 public:
  MergeForm form = MergeForm::normalised;
  MergeMistake mistake = MergeMistake::none;
  bool base_2 = false;
  /// Unless 0, it seeds errors as large as those of a GPU's fast functions.
  std::uint32_t noise = 0;

  /// Returns the merged log-sum-exp, and sets the weights for value().
  float weigh(float a, float b) {
    if (mistake != MergeMistake::plus_infinity_not_empty) {
      a = std::isinf(a) ? -INFINITY : a;
      b = std::isinf(b) ? -INFINITY : b;
    }
    reads_a_ = a != -INFINITY;
    reads_b_ = b != -INFINITY;
    if (!reads_a_ && !reads_b_) {
      of_a_ = of_b_ = mistake == MergeMistake::both_empty_nan ? NAN : 0;
      return -INFINITY;
    }
    const float lse = weigh_some(a, b);
    if (mistake == MergeMistake::weights_swapped && reads_a_ && reads_b_) std::swap(of_a_, of_b_);
    if (mistake == MergeMistake::narrow_weights) of_b_ = std::round(of_b_ * 256) / 256;
    return mistake == MergeMistake::lse_is_maximum ? std::max(a, b) : lse;
  }

  float value(float a, float b) const {
    if (mistake != MergeMistake::empty_output_read) {
      a = reads_a_ ? a : 0;
      b = reads_b_ ? b : 0;
    }
    return form == MergeForm::sigmoid ? a - of_b_ * (a - b) : of_a_ * a + of_b_ * b;
  }

 private:
  static constexpr float kLog2e = std::numbers::log2e_v<float>;

  /// Off by up to `ulps`.
  float roughly(float exact, int ulps) {
    if (noise == 0 || exact == 0 || !std::isfinite(exact)) return exact;
    noise = noise * 1664525U + 1013904223U;
    const float towards = (noise >> 31U) != 0 ? INFINITY : -INFINITY;
    for (int i = 0; i < ulps; ++i) exact = std::nextafter(exact, towards);
    return exact;
  }
  float exp2(float x) {
    const float power = x == 0 ? 1 : roughly(std::exp2(x), 2);
    return std::isnormal(power) || !std::isfinite(power) ? power : 0;
  }
  float log2(float x) {
    return x > 0.5F && x < 2 ? std::log2(x) + (roughly(1, 1) - 1) : roughly(std::log2(x), 1);
  }
  float divide(float x, float y) { return roughly(x / y, 1); }
  float exp(float x) { return exp2(base_2 ? x : x * kLog2e); }
  float log(float x) { return base_2 ? log2(x) : log2(x) * std::numbers::ln2_v<float>; }

  float weigh_some(float a, float b) {
    const float top = mistake == MergeMistake::no_maximum ? 0 : std::max(a, b);
    if (form == MergeForm::rebased) {
      const float unit = base_2 ? 1 : kLog2e;
      const float shift = top * unit;
      const float lse_in_2 = shift + log2(exp2(std::fma(a, unit, -shift)) + exp2(std::fma(b, unit, -shift)));
      const float lse = base_2 ? lse_in_2 : divide(lse_in_2, unit);
      of_a_ = exp2(a * unit - lse * unit);
      of_b_ = exp2(b * unit - lse * unit);
      return lse;
    }
    if (form == MergeForm::sigmoid) {
      of_b_ = divide(1, 1 + exp(a - b));
      if (!reads_a_) return b;
      return a + (b - a > 40 ? b - a : log(1 + exp(b - a)));
    }
    of_a_ = exp(a - top);
    of_b_ = exp(b - top);
    const float sum = of_a_ + of_b_;
    const float lse = top + log(sum);
    of_a_ = form == MergeForm::normalised ? divide(of_a_, sum) : exp(a - lse);
    of_b_ = form == MergeForm::normalised ? divide(of_b_, sum) : exp(b - lse);
    return lse;
  }

  float of_a_ = 0;
  float of_b_ = 0;
  bool reads_a_ = false;
  bool reads_b_ = false;
};

}  // namespace attnfuzz::faulty
