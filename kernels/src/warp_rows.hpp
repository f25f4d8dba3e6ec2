// One warp's query rows, which are held in registers, and the stages that process each step of keys.
//
// In mma's layout of a 16 x 8 tile, lane l holds columns 2 * (l % 4) and the next, of rows l / 4 and l / 4 +
// 8. So a lane holds part of every eighth row, and three neighbouring lanes hold the rest of it.
#pragma once

#include "fragments.hpp"
#include "softmax.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

template <class S>
class WarpRows {
 public:
  static constexpr int kRowTiles = S::kWarpRows / 16;
  static constexpr int kKeyTiles = S::kKeys / 8;
  static constexpr int kColumnTiles = S::kWarpColumns / 8;
  static constexpr int kLaneRows = 2 * kRowTiles;
  using Scores = float[kRowTiles][kKeyTiles][4];

  SIMT_DEVICE WarpRows(Staging<S>& staging, int thread)
      : staging_(staging),
        lane_(thread % kWarpSize),
        first_row_(thread / kWarpSize / S::kWarpsPerRow * S::kWarpRows),
        part_(thread / kWarpSize % S::kWarpsPerRow) {
    SIMT_UNROLL
    for (float& maximum : maximum_.of) maximum = -kInfinity;
  }

  SIMT_DEVICE int live_rows() const { return clamped(staging_.tile.rows - first_row_, 0, S::kWarpRows); }

  SIMT_DEVICE Span keys_seen_by_any() const {
    if (live_rows() == 0) return {};
    return {keys_of_row(0).begin, keys_of_row(live_rows() - 1).end};
  }

  SIMT_DEVICE Span keys_seen_by_all() const {
    if (live_rows() < S::kWarpRows) return {};
    return {keys_of_row(S::kWarpRows - 1).begin, keys_of_row(0).end};
  }

  /// Warps that share rows each multiply some of the columns, and must call `join_dots` after a barrier.
  template <class Element>
  SIMT_DEVICE void multiply_keys(const Call& call, Scores& dots) const {
    if constexpr (!S::kFp8 && !S::kWide) {
      simt::mma_from_shared<Element, S::kQkColumns / 16>(
          dots,
          [&](int step, int m) {
            return staging_.q.at({first_row_ + lane_ % 16, 16 * part_ + lane_ / 16 * 8}, 16 * m, 16 * step);
          },
          [&](int step, int n) {
            return staging_.k.at({lane_ / 16 * 8 + lane_ % 8, 16 * part_ + lane_ / 8 % 2 * 8}, 16 * n,
                                 16 * step);
          });
      return;
    }
    with_format<S>(call, [&](simt::Fp8 format) {
      SIMT_UNROLL
      for (int column = 0; column < S::kQkColumns; column += 16 * S::kWarpsPerRow) {
        if (skips_panel<S>(column, call.args.qk_size)) break;
        multiply_columns<Element>(staging_, format, lane_, {first_row_, 16 * part_}, column, dots);
      }
    });
    if constexpr (S::kWide) {
      SIMT_UNROLL
      for (int n = 0; n < kKeyTiles; ++n)
        staging_.dots[part_][n][lane_] = {{dots[0][n][0], dots[0][n][1], dots[0][n][2], dots[0][n][3]}};
    }
  }

  /// Adds up the warps' partial dot products. All warps add in the same order, so they get identical weights.
  SIMT_STAGE void join_dots(Scores& dots) const {
    static_assert(S::kRows == 16);
    SIMT_UNROLL
    for (int part = 0; part < S::kWarpsPerRow; ++part) {
      SIMT_UNROLL
      for (int n = 0; n < kKeyTiles; ++n) {
        const LaneDots terms = staging_.dots[part][n][lane_];
        SIMT_UNROLL
        for (int i = 0; i < 4; ++i) dots[0][n][i] = part == 0 ? terms.of[i] : dots[0][n][i] + terms.of[i];
      }
    }
  }

  /// Turns dot products into scores. `unmasked` says that every row sees every key of the step.
  SIMT_STAGE void score(const Scoring& scoring, int first_key, bool unmasked, Scores& scores) const {
    if (unmasked && !scoring.capped && !scoring.biased) {
      SIMT_UNROLL
      for (int r = 0; r < kLaneRows; ++r) {
        const float gain = staging_.rows[row_index(r)].scoring.gain;
        each_in_row(scores, r, [&](float& x, int) { x = simt::rounded_product(x, gain); });
      }
      return;
    }
    SIMT_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      const RowScoring row = staging_.rows[row_index(r)].scoring;
      float line[2 * kKeyTiles];
      each_in_row(scores, r, [&](float x, int i) { line[i] = x; });
      score_keys(scoring, staging_.tanh_gain, row, line, [&](int i) { return first_key + column_index(i); });
      each_in_row(scores, r, [&](float& x, int i) { x = line[i]; });
    }
  }

  /// Registers can be indexed only by constants, so a rolled loop first collects one mask bit for each score.
  SIMT_STAGE void mask_by_tree(const TreeMask& mask, int first_key, Scores& scores) const {
    std::uint64_t hidden = 0;
    SIMT_KEEP_LOOP
    for (int r = 0; r < kLaneRows; ++r) {
      const TreeRow row = tree_row_of(mask, staging_.tile, staging_.rows[row_index(r)]);
      uint32_t bits = 0;
      SIMT_UNROLL
      for (int i = 0; i < 2 * kKeyTiles; ++i) bits |= row.hides(first_key + column_index(i)) ? 1U << i : 0;
      hidden |= std::uint64_t{bits} << 2 * kKeyTiles * r;
    }
    SIMT_UNROLL
    for (int r = 0; r < kLaneRows; ++r)
      each_in_row(scores, r, [&](float& x, int i) {
        x = (hidden >> (2 * kKeyTiles * r + i) & 1) != 0 ? -kInfinity : x;
      });
  }

  /// Turns scores into weights, and rescales the running sums to the new maximum.
  SIMT_DEVICE void softmax(Scores& scores) {
    PerRow maximum = maximum_;
    SIMT_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      each_in_row(scores, r, [&](float x, int) { maximum.of[r] = simt::larger(maximum.of[r], x); });
    }
    join_neighbours(maximum, [](float a, float b) { return simt::larger(a, b); });
    SIMT_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      const float shift = shift_for(maximum.of[r]);
      const float rescale = simt::fast_exp2(maximum_.of[r] - shift);
      float sum = sum_.of[r] * rescale;
      each_in_row(scores, r, [&](float& x, int) {
        x = simt::fast_exp2(x - shift);
        sum += x;
      });
      sum_.of[r] = sum;
      each_in_row(out_, r, [&](float& x, int) { x *= rescale; });
    }
    maximum_ = maximum;
  }

  template <class Element>
  SIMT_DEVICE void accumulate_values(const Call& call, const Scores& weights) {
    if (skips_panel<S>(first_column(), call.args.v_size)) return;
    with_format<S>(call, [&](simt::Fp8 format) { multiply_values<Element>(format, weights); });
  }

  /// Writes the output and the log-sum-exp. A warp ends by calling either this or `store_partials`.
  SIMT_DEVICE void store(const Arguments& args) {
    if (live_rows() == 0) return;
    const float descale = v_descale_of(args, staging_.tile);
    join_sums();
    SIMT_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      if (row_index(r) >= staging_.tile.rows) continue;
      const Row& row = staging_.rows[row_index(r)];
      const Normalizer normalizer =
          normalize(mass_of(maximum_.of[r], sum_.of[r]), sink_of(args.sinks, row.head));
      each_pair_in_row(r, [&](int column, float low, float high) {
        simt::store_vector(
            staging_.q.at({row_index(r), column}),
            pack(args.dtype, low * normalizer.factor * descale, high * normalizer.factor * descale));
      });
      if (leads_row() && args.lse.data != nullptr) element_of(args.lse, row.token, row.head) = normalizer.lse;
    }
    simt::sync_warp();
    copy_out(args);
  }

  /// Writes each row's mass, and its weighted sum of V unless it saw no key, at the place `index_of(row)`.
  template <class IndexOf>
  SIMT_DEVICE void store_partials(Mass* masses, float* values, int head_size, float descale,
                                  IndexOf index_of) {
    struct alignas(8) Pair {
      float low;
      float high;
    };
    join_sums();
    SIMT_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      if (row_index(r) >= staging_.tile.rows) continue;
      const int64_t index = index_of(staging_.rows[row_index(r)]);
      const Mass mass = mass_of(maximum_.of[r], sum_.of[r]);
      if (leads_row()) masses[index] = mass;
      if (mass.empty()) continue;
      each_pair_in_row(r, [&](int column, float low, float high) {
        if (column < head_size)
          simt::store_vector(values + index * head_size + column, Pair{low * descale, high * descale});
      });
    }
  }

 private:
  struct PerRow {
    float of[kLaneRows];
  };

  /// The tile row of this lane's r-th row, and the tile column of its i-th column.
  SIMT_DEVICE int row_index(int r) const { return first_row_ + 8 * r + lane_ / 4; }
  SIMT_DEVICE int column_index(int i) const { return i / 2 * 8 + lane_ % 4 * 2 + i % 2; }

  /// The first of the warp's columns in V and in the output.
  SIMT_DEVICE int first_column() const { return part_ * S::kWarpColumns; }
  SIMT_DEVICE bool leads_row() const { return lane_ % 4 == 0 && part_ == 0; }

  static SIMT_DEVICE uint32_t pack(Dtype dtype, float low, float high) {
    return dtype == Dtype::fp16 ? simt::pack<simt::Half>(low, high) : simt::pack<simt::BFloat16>(low, high);
  }

  SIMT_DEVICE Span keys_of_row(int row) const { return staging_.rows[first_row_ + row].scoring.keys; }

  template <int kTiles, class Function>
  static SIMT_DEVICE void each_in_row(float (&tiles)[kRowTiles][kTiles][4], int r, Function function) {
    SIMT_UNROLL
    for (int n = 0; n < kTiles; ++n) {
      function(tiles[r / 2][n][r % 2 * 2], 2 * n);
      function(tiles[r / 2][n][r % 2 * 2 + 1], 2 * n + 1);
    }
  }

  template <class Function>
  SIMT_DEVICE void each_pair_in_row(int r, Function function) const {
    SIMT_UNROLL
    for (int n = 0; n < kColumnTiles; ++n) {
      const auto& tiles = out_[r / 2];
      if constexpr (S::kFp8) {
        // Undo the split into even and odd columns that `load_values` made.
        const int i = r % 2 * 2 + n % 2;
        function(n / 2 * 16 + lane_ % 4 * 4 + n % 2 * 2, tiles[n / 2 * 2][i], tiles[n / 2 * 2 + 1][i]);
      } else {
        function(first_column() + column_index(2 * n), tiles[n][r % 2 * 2], tiles[n][r % 2 * 2 + 1]);
      }
    }
  }

  template <class Element>
  SIMT_DEVICE void multiply_values(simt::Fp8 format, const Scores& weights) {
    SIMT_UNROLL
    for (int step = 0; step < S::kKeys / 16; ++step) {
      // Two adjacent accumulator tiles already have the register layout of the next product's left operand.
      uint32_t weight_fragments[kRowTiles][4];
      SIMT_UNROLL
      for (int m = 0; m < kRowTiles; ++m) {
        SIMT_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float* pair = &weights[m][2 * step + i / 2][i % 2 * 2];
          weight_fragments[m][i] = simt::pack<Element>(pair[0], pair[1]);
        }
      }
      uint32_t v_fragments[kColumnTiles / 2][4];
      load_values<Element>(staging_, format, lane_, first_column(), 16 * step, v_fragments);
      simt::mma<Element>(out_, weight_fragments, v_fragments);
    }
  }

  template <class Join>
  static SIMT_DEVICE void join_neighbours(PerRow& values, Join join) {
    SIMT_UNROLL
    for (int distance = 1; distance <= 2; ++distance) {
      const PerRow other = simt::shuffle_xor(values, distance);
      SIMT_UNROLL
      for (int r = 0; r < kLaneRows; ++r) values.of[r] = join(values.of[r], other.of[r]);
    }
  }

  SIMT_DEVICE void join_sums() {
    join_neighbours(sum_, [](float a, float b) { return a + b; });
  }

  /// Staging the output in shared memory turns each lane's scattered pairs into contiguous 16-byte stores.
  SIMT_DEVICE void copy_out(const Arguments& args) const {
    using Share = Pieces<Bits16, S::kWarpRows, S::kWarpColumns, kWarpSize>;
    const Share share(lane_);
    const int column = first_column() + share.column;
    if (column >= args.v_size) return;
    const int first = first_row_ + share.first_line;
    const int end = lesser(first + Share::kLinesEach, staging_.tile.rows);
    for (int line = first; line < end; ++line) {
      const int64_t offset =
          offset_of(args.out, staging_.rows[line].token, staging_.rows[line].head) + column;
      simt::store_vector(static_cast<Bits16*>(args.out.data) + offset,
                         simt::load_vector<simt::Bytes16>(staging_.q.at({line, column})));
    }
  }

  Staging<S>& staging_;
  int lane_;
  int first_row_;
  int part_;                                    ///< The warp's index among those that share its rows.
  float out_[kRowTiles][kColumnTiles][4] = {};  ///< Not yet normalised.
  PerRow maximum_;
  PerRow sum_ = {};  ///< It covers only this lane's keys until `join_sums`.
};

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
