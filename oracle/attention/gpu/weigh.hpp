// The kernel that turns scores into weights with their errors, and multiplies both by V.
#pragma once

#include "oracle/attention/gpu/powers.hpp"
#include "oracle/attention/gpu/tile.hpp"

namespace attnfuzz::oracle::gpu {

/// A thread block takes one block of rows, one segment of keys and kTileColumns columns of V. In each step of
/// 32 keys, a lane computes eight weights of one row, and then a warp multiplies all weights by 32 columns.
template <class On>
class Weigh {
 public:
  /// The padding keeps the four keys that a warp reads at once in different banks.
  struct alignas(16) Cells {
    double weights[kLanes][kTileRows + 4];
    float errors[kLanes][kTileRows + 8];
  };
  struct Shared {
    Cells steps[2];
    Normalised rows[kTileRows];
    Powers powers;
    float v_largest[kSegmentKeys];
    bool fits[kWarps];  ///< Whether the keys that each warp looked at allow TF32.
  };

  ORACLE_DEVICE Weigh(const Round& round, Shared& shared)
      : round_(round),
        shared_(shared),
        segment_(On::block() / round.tables.slabs()),
        index_(round.scratch.segment_owners[segment_]),
        block_(round.blocks[index_]),
        begin_(static_cast<int>(segment_ - block_.first_segment) * kSegmentKeys),
        keys_(static_cast<int>(std::min<std::int64_t>(kSegmentKeys, block_.keys() - begin_))),
        first_column_(static_cast<int>(On::block() % round.tables.slabs()) * kTileColumns + warp() * kLanes) {
  }

  ORACLE_DEVICE void run() {
    const Scratch& scratch = round_.scratch;
    const std::int64_t widened = first_widened(round_, block_) + begin_;
    // Under narrow_partials a weight's error in the numerator can be arbitrarily large, so TF32 is not used.
    int fits =
        block_.is_long() && !round_.tables.requests[0].setting.arithmetic.steps.has(Step::narrow_partials)
            ? 1
            : 0;
    ORACLE_UNROLL
    for (int n = 0; n < kSegmentPanels; ++n) {
      const int key = n * kThreads + On::thread();
      const Widened v = scratch.v_facts[widened + std::min(key, keys_ - 1)];
      fits &= v.fits_tf32;
      shared_.v_largest[key] = v.magnitudes.largest;
    }
    const bool warp_fits = Threads<On>::in_all_lanes(fits != 0);
    if (lane() == 0) shared_.fits[warp()] = warp_fits;
    Threads<On>::copy_rows(shared_.rows, scratch.normalised + index_ * kTileRows);
    shared_.powers.fill(On::thread());
    On::sync_block();
    const bool tf32 = shared_.fits[0] && shared_.fits[1] && shared_.fits[2] && shared_.fits[3];
    const float* v = scratch.v + widened * round_.tables.width() + first_column_;
    multiply(v, false);
    if (!tf32) multiply(v, true);
  }

 private:
  static constexpr int kOwnKeys = kLanes / kWarps;
  /// For TF32, an error is scaled into fp32's normal range, and raised to this minimum unless it is zero.
  static constexpr float kLeastScaledError = 0x1p-85F;
  static constexpr double kErrorScale = 0x1p85;

  static ORACLE_DEVICE int lane() { return Threads<On>::lane(); }
  static ORACLE_DEVICE int warp() { return Threads<On>::warp(); }
  /// Lanes past the last row repeat it, and their results are never used.
  ORACLE_DEVICE int own_row() const { return std::min(lane(), block_.rows - 1); }
  /// The row that this lane's n-th left line holds.
  static ORACLE_DEVICE int row_of_line(int n) { return lane() / 4 * 2 + n % 2 + n / 2 * 16; }

  /// If TF32 cannot be used, a second pass with `errors_only` sums the weights' errors times |v| in fp64.
  ORACLE_DEVICE void multiply(const float* v, bool errors_only) {
    const int width = round_.tables.width();
    const int rows = block_.rows;
    const bool has_columns = first_column_ < width;
    const Pair* scores = round_.scratch.scores + block_.first_pair +
                         (std::int64_t{begin_} + std::int64_t{warp()} * kOwnKeys) * rows + own_row();
    Tile<On, double> values;
    Tile<On, float> spreads;
    KeySums sums;
    // A warp that lies past the last column loads the first columns instead, and ignores them.
    if (!has_columns) v -= first_column_;
    Slice<float> v_ahead[kSlicesAhead];
    const auto load_v = [&](int first, int s) {
      v_ahead[s] = load_slice<On>(v + std::int64_t{first + s * kSliceDepth} * width, width);
    };
    Pair loaded[kOwnKeys];
    const auto load_scores = [&](int first) {
      ORACLE_UNROLL
      for (int n = 0; n < kOwnKeys; ++n) loaded[n] = scores[std::int64_t{first + n} * rows];
    };
    ORACLE_UNROLL
    for (int s = 0; s < kSlicesAhead; ++s) load_v(0, s);
    load_scores(0);
    ORACLE_NO_UNROLL
    for (int first = 0; first < keys_; first += kLanes) {
      Cells& step = shared_.steps[first / kLanes % 2];
      const int following = std::min(first + kLanes, keys_ - kLanes);
      sums += weigh_keys(loaded, first, errors_only, step);
      load_scores(following);
      On::sync_block();
      if (!has_columns) continue;
      ORACLE_UNROLL
      for (int s = 0; s < kSlicesAhead; ++s) {
        values.add(left_slice(step.weights, s * kSliceDepth), in_fp64(v_ahead[s], errors_only));
        add_spreads(spreads, left_slice(step.errors, s * kSliceDepth), in_tf32(v_ahead[s]));
        load_v(following, s);
      }
    }
    if (first_column_ < kTileColumns) round_.scratch.part_sums[segment_ * kThreads + On::thread()] = sums;
    if (has_columns) store(values, spreads, errors_only);
  }

  /// Each error is split into two TF32 numbers, its leading bits and the remainder, to keep enough precision.
  static ORACLE_DEVICE void add_spreads(Tile<On, float>& spreads, const Slice<float>& errors,
                                        const Slice<float>& v) {
    spreads.add(in_tf32(errors), v);
    spreads.add(mapped(errors, [](float x) { return tf32_magnitude(x - tf32_magnitude(x)); }), v);
  }

  template <class T, int kStride>
  static ORACLE_DEVICE Slice<T> left_slice(const T (&cells)[kLanes][kStride], int first_key) {
    Slice<T> slice;
    ORACLE_UNROLL
    for (int i = 0; i < 8; i += 2) {
      const Two<T> two =
          *reinterpret_cast<const Two<T>*>(&cells[first_key + lane() % 4 + i / 4 * 4][row_of_line(i % 4)]);
      slice.at[i / 4][i % 4] = two.at[0];
      slice.at[i / 4][i % 4 + 1] = two.at[1];
    }
    return slice;
  }

  /// Writes this thread's weights and their errors for one step to shared memory.
  ORACLE_DEVICE KeySums weigh_keys(const Pair (&scores)[kOwnKeys], int first, bool errors_only,
                                   Cells& step) const {
    Normalised row = shared_.rows[own_row()];
    const int first_key = warp() * kOwnKeys;
    const float* v_largest = shared_.v_largest + first + first_key;
    const auto put = [&](int n, double weight, double error) {
      step.weights[first_key + n][lane()] = errors_only ? error : weight;
      const auto scaled = static_cast<float>(error * kErrorScale);
      step.errors[first_key + n][lane()] = error == 0 ? 0 : std::max(scaled, float{kLeastScaledError});
    };
    int unusual = 0;
    ORACLE_UNROLL
    for (const Pair& score : scores) unusual |= row.bound.is_ordinary(score.value, score.size) ? 0 : 1;
    if (unusual == 0) {
      double weights[kOwnKeys];
      ORACLE_UNROLL
      for (int n = 0; n < kOwnKeys; ++n)
        weights[n] = shared_.powers.exp(-(row.softmax.max - scores[n].value));
      ORACLE_UNROLL
      for (int n = 0; n < kOwnKeys; ++n) {
        const double weight = weights[n] * row.share;
        const double gap = row.softmax.max - scores[n].value;
        put(n, weight, row.bound.add_ordinary_key(weight, gap, scores[n].size, v_largest[n]));
      }
    } else {
      ORACLE_NO_UNROLL
      for (int n = 0; n < kOwnKeys; ++n) {
        // Select instead of indexing, since a variable index would move the scores out of registers.
        Pair score{};
        ORACLE_UNROLL
        for (int i = 0; i < kOwnKeys; ++i) score = i == n ? scores[i] : score;
        const double gap = row.softmax.max - score.value;
        const bool hidden = score.size == kHiddenKey;
        const double weight = hidden ? 0 : shared_.powers.exp(-gap) * row.share;
        put(n, weight, hidden ? 0 : row.bound.add_key(weight, gap, score.size, {v_largest[n]}));
      }
    }
    return row.bound.sums();
  }

  ORACLE_DEVICE void store(const Tile<On, double>& values, const Tile<On, float>& spreads,
                           bool errors_only) const {
    const std::int64_t width = round_.tables.width();
    Pair* parts = round_.scratch.parts + segment_ * kTileRows * width + first_column_;
    const auto part = [&](int line, int column) -> Pair& {
      return parts[row_of_line(line) * width + column];
    };
    if (errors_only)
      return values.for_each_sum([&](int line, int column, double sum) { part(line, column).size = sum; });
    const double factor = tf32_allowance(std::int64_t{2} * keys_) / kErrorScale;
    ORACLE_UNROLL
    for (int i = 0; i < 32; ++i)
      part(i / 8, lane() % 4 * 8 + i % 8) = {values.sum(i / 8, i % 8), spreads.sum(i / 8, i % 8) * factor};
  }

  const Round& round_;
  Shared& shared_;
  std::int64_t segment_;
  std::int64_t index_;
  const RowBlock& block_;
  int begin_;  ///< The segment's first key, counted from the block's first.
  int keys_;
  int first_column_;  ///< The first column of V for this warp.
};

}  // namespace attnfuzz::oracle::gpu
