// The softmax and the output for the two query rows of which each lane holds a part.
#pragma once

#include <cfloat>

#include "../src/softmax.hpp"
#include "loaders.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

using Scores = float[kKeys / 2];

template <class S>
class LaneRows {
 public:
  using Element = typename S::Element;

  uint32_t weights[kKeys / 4];
  float out[S::kColumns / 2] = {};  ///< Not yet normalised.

  /// `rows` points to the warp's 16 rows.
  SIMT_DEVICE LaneRows(const Parameters& parameters, const Row* rows, int lane)
      : parameters_(parameters), rows_(rows), lane_(lane) {
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r)
      gain_[r] = has_only_gain() && row(r).scoring.gain > 0 ? row(r).scoring.gain : 1;
    // A padding row has an empty range of keys, so the mask for the end of the range hides all its keys.
    seen_by_all_ = {__reduce_max_sync(~0U, rows[lane % 16].scoring.keys.begin),
                    __reduce_min_sync(~0U, rows[lane % 16].scoring.keys.end)};
  }

  /// Turns a step's dot products into weights. It first tries the maximum of earlier steps, and finds a new
  /// one only if the weights come out too large. Under ALiBi they often would, so it skips that attempt.
  SIMT_DEVICE void weigh(Scores& scores, int first_key) {
    if (!has_only_gain()) apply_options(scores, first_key);
    if (first_key < seen_by_all_.begin) mask<&Span::begin>(scores, first_key);
    if (first_key + kKeys > seen_by_all_.end) mask<&Span::end>(scores, first_key);
    const bool biased = parameters_.call.scoring.biased;
    bool lags[2] = {biased || maximum_[0] == -kInfinity, biased || maximum_[1] == -kInfinity};
    float sums[2];
#pragma unroll 1
    for (bool again = false;; again = true) {
      if (__any_sync(~0U, lags[0] || lags[1])) raise_maximum(scores, lags);
      exponentiate(scores, sums);
      for (int r = 0; r < 2; ++r) lags[r] = sums[r] > kLargestSum;
      if (again || !__any_sync(~0U, lags[0] || lags[1])) break;
    }
    for (int r = 0; r < 2; ++r) sum_[r] += sums[r];
  }

  /// Stages the output in shared memory, to turn a lane's scattered pairs into contiguous 16-byte stores.
  SIMT_DEVICE void store(typename Shared<S>::Queries& lines, const int64_t* offsets, int first_line,
                         int live_rows) {
    const Arguments& args = parameters_.call.args;
    // This stops the compiler from hoisting the addresses below out of the tile loop, which wastes registers.
    asm volatile("" : "+r"(lane_));
    float factors[2];
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      sum_[r] += simt::shuffle_xor(sum_[r], 1);
      sum_[r] += simt::shuffle_xor(sum_[r], 2);
      const Normalizer normalizer =
          normalize(mass_of(maximum_[r], sum_[r]), sink_of(args.sinks, row(r).head));
      factors[r] = normalizer.factor;
      if (args.lse.data != nullptr && lane_ % 4 == 0 && row_index(r) < live_rows)
        element_of(args.lse, row(r).token, row(r).head) = normalizer.lse;
    }
    SIMT_UNROLL
    for (int n = 0; n < S::kColumns / 16; ++n) {
      const auto pair = [&](int i) {
        return simt::pack<Element>(out[8 * n + 2 * i] * factors[i % 2],
                                   out[8 * n + 2 * i + 1] * factors[i % 2]);
      };
      store_matrices(lines.at(first_line + lane_ % 16, 16 * n + lane_ / 16 * 8),
                     {pair(0), pair(1), pair(2), pair(3)});
    }
    simt::sync_warp();
    const LinePieces<S> piece(lane_);
    auto* target = static_cast<Element*>(args.out.data) + piece.column;
    SIMT_UNROLL
    for (int i = 0; i < 16; i += piece.kLinesAtOnce) {
      const int line = i + piece.line;
      store_if(line < live_rows && piece.column < args.v_size, target + offsets[first_line + line],
               simt::load_vector<uint4>(lines.at(first_line + line, piece.column)));
    }
    simt::sync_warp();
  }

 private:
  /// The limit on the sum of a lane's weights in one step. The error bound allows weights of up to 2^8.
  static constexpr float kLargestSum = 256;

  SIMT_DEVICE int row_index(int r) const { return lane_ / 4 + 8 * r; }
  SIMT_DEVICE const Row& row(int r) const { return rows_[row_index(r)]; }
  SIMT_DEVICE int own_column() const { return lane_ % 4 * 2; }

  /// Calls `function(element, column - own_column())` for each of this lane's elements in row r.
  template <int kCount, class Function>
  static SIMT_DEVICE void each_in_row(float (&elements)[kCount], int r, Function function) {
    SIMT_UNROLL
    for (int n = 0; n < kCount / 4; ++n) {
      function(elements[4 * n + 2 * r], 8 * n);
      function(elements[4 * n + 2 * r + 1], 8 * n + 1);
    }
  }

  /// Whether scores only need a positive scale. That keeps their order, so it can be fused into the exponent.
  SIMT_DEVICE bool has_only_gain() const {
    const Scoring& scoring = parameters_.call.scoring;
    return !scoring.capped && !scoring.biased && scoring.scale_gain >= FLT_MIN;
  }

  SIMT_DEVICE void apply_options(Scores& scores, int first_key) {
    const Scoring& scoring = parameters_.call.scoring;
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      const RowScoring& own = row(r).scoring;
      const float gain = own.gain;
      if (scoring.capped) {
        each_in_row(scores, r, [&](float& x, int) {
          x = fmaf(fast_reciprocal(simt::fast_exp2(x * parameters_.exp_gain) + 1), -2 * gain, gain);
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
  SIMT_DEVICE void raise_maximum(Scores& scores, const bool (&lags)[2]) {
    float rescale[2];
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) {
      float chains[2] = {-kInfinity, -kInfinity};
      each_in_row(scores, r, [&](float x, int column) { chains[column % 2] = fmaxf(chains[column % 2], x); });
      float top = fmaxf(chains[0], chains[1]);
      top = fmaxf(top, simt::shuffle_xor(top, 1));
      top = simt::rounded_product(fmaxf(top, simt::shuffle_xor(top, 2)), gain_[r]);
      const bool wanted = (__ballot_sync(~0U, lags[r]) >> (lane_ / 4 * 4) & 0xfU) != 0;
      const bool moves = wanted && top > maximum_[r];
      rescale[r] = simt::fast_exp2(moves && maximum_[r] != -kInfinity ? maximum_[r] - top : 0);
      maximum_[r] = moves ? top : maximum_[r];
      sum_[r] *= rescale[r];
    }
    if (!__any_sync(~0U, rescale[0] != 1 || rescale[1] != 1)) return;
    SIMT_UNROLL
    for (int r = 0; r < 2; ++r) each_in_row(out, r, [&](float& x, int) { x *= rescale[r]; });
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

  /// Stores four 8 x 8 matrices. Each lane passes the address of one line of one matrix.
  static SIMT_DEVICE void store_matrices(void* line, uint4 words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(line)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
  }

  /// Stores under a predicate. With a branch, each store would have to wait for its own load.
  static SIMT_DEVICE void store_if(bool wanted, void* target, uint4 words) {
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}"
                 :
                 : "r"(wanted ? 1 : 0), "l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
  }

  static SIMT_DEVICE float fast_reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  const Parameters& parameters_;
  const Row* rows_;
  int lane_;
  Span seen_by_all_;  ///< The keys that all of the warp's rows see.
  float gain_[2];
  float maximum_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {};  ///< It covers only this lane's keys until store() adds up the lanes.
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
