// The running softmax of the two query rows of which each lane holds a part.
#pragma once

#include <cfloat>

#include "job.hpp"
#include "products.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

/// A step has kKeys keys.
template <class Element, int kKeys>
class LaneSoftmax {
 public:
  using Scores = float[kKeys / 2];

  uint32_t weights[kKeys / 4] = {};

  /// `rows` points to the warp's 16 rows.
  SIMT_DEVICE LaneSoftmax(const Job& job, const Row* rows, int lane) : job_(job), rows_(rows), lane_(lane) {
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r)
      gain_[r] = has_only_gain() && row(r).scoring.gain > 0 ? row(r).scoring.gain : 1;
    seen_by_all_ = {__reduce_max_sync(~0U, rows[lane % 16].scoring.keys.begin),
                    __reduce_min_sync(~0U, rows[lane % 16].scoring.keys.end)};
  }

  /// Most steps need no option, no mask and no new maximum. This turns the dot products of such a step into
  /// weights with as few branches as possible, since the tensor cores wait for it. If it returns false, the
  /// caller must use `score` and `weigh`.
  SIMT_DEVICE bool weigh_quickly(const Scores& scores, int first_key) {
    if (__builtin_expect(first_key > last_quick_, 0)) return false;
    float sums[2];
    exponentiate(scores, sums);
    if (__builtin_expect(__any_sync(~0U, sums[0] > kLargestSum || sums[1] > kLargestSum), 0)) return false;
    for (int r = 0; r < 2; ++r) sum_[r] += sums[r];
    return true;
  }

  /// Lets the steps after the one at `first_key` be quick, as far as they can and end by `end`.
  SIMT_DEVICE void allow_quick_steps(int first_key, int end) {
    const bool is_ready = has_only_gain() && first_key + kKeys >= seen_by_all_.begin &&
                          __all_sync(~0U, maximum_[0] != -kInfinity && maximum_[1] != -kInfinity);
    last_quick_ = is_ready ? lesser(seen_by_all_.end, end) - kKeys : -1;
  }

  /// Applies the options and the mask to a step's dot products.
  SIMT_DEVICE void score(Scores& scores, int first_key) {
    if (!has_only_gain()) apply_options(scores, first_key);
    if (first_key < seen_by_all_.begin) mask<&Span::begin>(scores, first_key);
    if (first_key + kKeys > seen_by_all_.end) mask<&Span::end>(scores, first_key);
  }

  /// Turns scores into weights, and calls `rescale(factors)` if the warp's earlier sums must shrink. It first
  /// tries the maximum of earlier steps, and finds a new one only if the weights come out too large. Under
  /// ALiBi they often would, so it skips that attempt.
  template <class Rescale>
  SIMT_DEVICE void weigh(Scores& scores, Rescale rescale) {
    const bool is_eager = job_.call.scoring.biased;
    bool lags[2] = {is_eager || maximum_[0] == -kInfinity, is_eager || maximum_[1] == -kInfinity};
    float sums[2];
#pragma unroll 1
    for (bool again = false;; again = true) {
      if (__any_sync(~0U, lags[0] || lags[1])) raise_maximum(scores, lags, rescale);
      exponentiate(scores, sums);
      for (int r = 0; r < 2; ++r) lags[r] = sums[r] > kLargestSum;
      if (again || !__any_sync(~0U, lags[0] || lags[1])) break;
    }
    for (int r = 0; r < 2; ++r) sum_[r] += sums[r];
  }

  /// The maximum that `weigh` subtracts may lag, so a caller that needs the true one calls this in each step.
  SIMT_DEVICE void note_largest(Scores& scores) {
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r)
      each_in_row(scores, r, [&](float x, int) { largest_[r] = fmaxf(largest_[r], x); });
  }

  /// Returns the largest noted score of the lane's r-th row, in base e. The whole warp must call it.
  SIMT_DEVICE float largest(int r) const {
    const float half = fmaxf(largest_[r], simt::shuffle_xor(largest_[r], 1));
    return fmaxf(half, simt::shuffle_xor(half, 2)) * gain_[r] * kLn2;
  }

  /// Returns the mass of the lane's r-th row over all steps. The whole warp must call it.
  SIMT_DEVICE Mass mass(int r) const {
    const float half = sum_[r] + simt::shuffle_xor(sum_[r], 1);
    return mass_of(maximum_[r], half + simt::shuffle_xor(half, 2));
  }

  /// Stores the masses of a split, or else the log-sum-exp. It sets the factors that normalise the output.
  SIMT_DEVICE void finish(int live_rows, int split, float (&factors)[2]) const {
    const Arguments& args = job_.call.args;
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Mass keys = mass(r);
      const Normalizer normalizer = normalize(keys, sink_of(args.sinks, row(r).head));
      factors[r] = normalizer.factor;
      if (!speaks_for(r, live_rows)) continue;
      if (job_.splits.merged) {
        job_.partials.masses[job_.partial_of(row(r), split)] = keys;
      } else if (args.lse.data != nullptr) {
        element_of(args.lse, row(r).token, row(r).head) = normalizer.lse;
      }
    }
  }

  SIMT_DEVICE const Row& row(int r) const { return rows_[lane_ / 4 + 8 * r]; }
  /// Whether this lane is the one that stores the statistics of its r-th row.
  SIMT_DEVICE bool speaks_for(int r, int live_rows) const {
    return lane_ % 4 == 0 && lane_ / 4 + 8 * r < live_rows;
  }

 private:
  /// The limit on the sum of a lane's weights in one step. The error bound allows weights of up to 2^8.
  static constexpr float kLargestSum = 256;

  SIMT_DEVICE int own_column() const { return lane_ % 4 * 2; }

  /// Whether scores only need a positive scale. That keeps their order, so it can be fused into the exponent.
  SIMT_DEVICE bool has_only_gain() const {
    const Scoring& scoring = job_.call.scoring;
    return !scoring.capped && !scoring.biased && scoring.scale_gain >= FLT_MIN;
  }

  SIMT_DEVICE void apply_options(Scores& scores, int first_key) {
    const Scoring& scoring = job_.call.scoring;
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const RowScoring& own = row(r).scoring;
      const float gain = own.gain;
      if (scoring.capped) {
        each_in_row(scores, r, [&](float& x, int) {
          x = fmaf(fast_reciprocal(simt::fast_exp2(x * job_.exp_gain) + 1), -2 * gain, gain);
        });
      } else {
        each_in_row(scores, r, [&](float& x, int) { x = simt::rounded_product(x, gain); });
      }
      if (!scoring.biased) continue;
      const auto back = static_cast<float>(own.position - first_key - own_column());
      const float slope = own.slope;
      each_in_row(scores, r,
                  [&](float& x, int column) { x -= slope * fabsf(back - static_cast<float>(column)); });
    }
  }

  /// Hides the keys that lie beyond one end, `kEnd`, of each row's visible range.
  template <int Span::* kEnd>
  SIMT_DEVICE void mask(Scores& scores, int first_key) {
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int edge = row(r).scoring.keys.*kEnd - first_key - own_column();
      each_in_row(scores, r, [&](float& x, int column) {
        x = (column < edge) == (kEnd == &Span::end) ? x : -kInfinity;
      });
    }
  }

  /// Raises the maximum only in rows where a lane set `lags`, so that no row's bits depend on another's.
  template <class Rescale>
  SIMT_DEVICE void raise_maximum(Scores& scores, const bool (&lags)[2], Rescale rescale) {
    float factors[2];
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      float chains[2] = {-kInfinity, -kInfinity};
      each_in_row(scores, r, [&](float x, int column) { chains[column % 2] = fmaxf(chains[column % 2], x); });
      float top = fmaxf(chains[0], chains[1]);
      top = fmaxf(top, simt::shuffle_xor(top, 1));
      top = simt::rounded_product(fmaxf(top, simt::shuffle_xor(top, 2)), gain_[r]);
      const bool wanted = (__ballot_sync(~0U, lags[r]) >> (lane_ / 4 * 4) & 0xfU) != 0;
      const bool moves = wanted && top > maximum_[r];
      factors[r] = simt::fast_exp2(moves && maximum_[r] != -kInfinity ? maximum_[r] - top : 0);
      maximum_[r] = moves ? top : maximum_[r];
      sum_[r] *= factors[r];
    }
    if (__any_sync(~0U, factors[0] != 1 || factors[1] != 1)) rescale(factors);
  }

  /// Two adjacent 8-column tiles of scores already have the layout of the next product's left operand.
  SIMT_DEVICE void exponentiate(const Scores& scores, float (&sums)[2]) {
    SIMT_UNROLL
    for (int i = 0; i < kKeys / 4; ++i) {
      const int r = i % 2;
      const int first = 2 * i;
      const float left = simt::fast_exp2(fmaf(scores[first], gain_[r], -shift_for(maximum_[r])));
      const float right = simt::fast_exp2(fmaf(scores[first + 1], gain_[r], -shift_for(maximum_[r])));
      sums[r] = i < 2 ? left + right : sums[r] + (left + right);
      weights[i] = simt::pack<Element>(left, right);
    }
  }

  static SIMT_DEVICE float fast_reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  const Job& job_;
  const Row* rows_;
  int lane_;
  Span seen_by_all_;     ///< The keys that all of the warp's rows see.
  int last_quick_ = -1;  ///< The last key at which a quick step may start.
  float gain_[2];
  float maximum_[2] = {-kInfinity, -kInfinity};
  float largest_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {};  ///< It covers only this lane's keys; mass() adds up the lanes.
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
