// The kernels that compute the scores with their errors, and then each row's maximum and denominator.
#pragma once

#include "oracle/attention/gpu/powers.hpp"
#include "oracle/attention/gpu/tile.hpp"

namespace attnfuzz::oracle::gpu {

/// A thread block scores one block of rows against one stretch of keys. Each warp multiplies 32 keys of each
/// panel, and then each lane turns the dot products of one row into scores.
template <class On>
class Score {
 public:
  struct Shared {
    struct alignas(16) OfWarp {
      // The padding keeps the keys that a warp writes at once in different banks.
      double values[kLanes][kTileRows + 2];
      float sizes[kLanes][kTileRows + 2];
      Widened keys[kLanes];
    } warps[kWarps];
    Query queries[kTileRows];
    Powers powers;
  };

  ORACLE_DEVICE Score(const Round& round, Shared& shared)
      : round_(round),
        index_(round.scratch.stretch_owners[On::block()]),
        block_(round.blocks[index_]),
        shared_(shared),
        query_(shared.queries[lane()]),
        own_(shared.warps[Threads<On>::warp()]) {}

  ORACLE_DEVICE void run() {
    const Scratch& scratch = round_.scratch;
    Threads<On>::copy_rows(shared_.queries, scratch.queries + index_ * kTileRows);
    shared_.powers.fill(On::thread());
    constexpr int kStretchKeys = kStretchPanels * kTileColumns;
    const auto begin = static_cast<int>(On::block() - block_.first_stretch) * kStretchKeys;
    const auto end = static_cast<int>(std::min<std::int64_t>(begin + kStretchKeys, block_.keys()));
    const std::int64_t widened = first_widened(round_, block_);
    const std::int64_t depth = round_.tables.depth();
    const auto k_from = [&](int key) { return scratch.k + (widened + key) * depth; };
    int first = begin + Threads<On>::warp() * kLanes;
    Ahead ahead;
    ORACLE_UNROLL
    for (int s = 0; s < kSlicesAhead; ++s) load(ahead, s, k_from(first), q());
    Widened next = scratch.k_facts[widened + first + lane()];
    On::sync_block();
    Mass mass;
    ORACLE_NO_UNROLL
    for (; first < end; first += kTileColumns) {
      const int following = first + kTileColumns < end ? first + kTileColumns : first;
      Pair* scores = scratch.scores + block_.first_pair + std::int64_t{first} * block_.rows;
      own_.keys[lane()] = next;
      const bool tf32 =
          Threads<On>::in_all_lanes(block_.is_long() && query_.fits_tf32 && next.fits_tf32 != 0);
      next = scratch.k_facts[widened + following + lane()];
      if (!tf32) multiply(ahead, k_from(first), k_from(first), scores, true, false);
      multiply(ahead, k_from(first), k_from(following), scores, false, tf32);
      On::sync_warp();
      if (lane() < block_.rows) score_row(first, tf32, scores + lane(), mass);
      On::sync_warp();
    }
    scratch.masses[On::block() * kThreads + On::thread()] = mass;
  }

 private:
  /// This many keys are scored together, so that their instructions can overlap.
  static constexpr int kAtOnce = 8;

  static ORACLE_DEVICE int lane() { return Threads<On>::lane(); }

  ORACLE_DEVICE const float* q() const {
    return round_.scratch.q + index_ * round_.tables.depth() * kTileRows;
  }

  struct Ahead {
    Slice<float> k[kSlicesAhead];
    Slice<float> q[kSlicesAhead];
  };

  static ORACLE_DEVICE void load(Ahead& ahead, int slice, const float* k, const float* q) {
    const int offset = slice * kSliceDepth * kLanes;
    ahead.k[slice] = load_slice<On>(k + offset, kLanes);
    ahead.q[slice] = load_slice<On>(q + offset, kTileRows);
  }

  /// Writes the dot products and sums of |q·k| to shared memory, and prefetches `next_k` into `ahead`. With
  /// `magnitudes` set, it computes only the sums of |q·k|, in fp64, and writes them to `scores`.
  ORACLE_DEVICE void multiply(Ahead& ahead, const float* k, const float* next_k, Pair* scores,
                              bool magnitudes, bool tf32) {
    const int depth = round_.tables.depth();
    Tile<On, double> values;
    Tile<On, float> sizes;
    ORACLE_NO_UNROLL
    for (int done = kTileDepth; done <= depth; done += kTileDepth) {
      const int offset = done < depth ? done * kLanes : 0;
      ORACLE_UNROLL
      for (int s = 0; s < kSlicesAhead; ++s) {
        // The branch also stops the compiler from moving all the loads to the end of the loop.
        if (tf32) sizes.add(in_tf32(ahead.k[s]), in_tf32(ahead.q[s]));
        values.add(in_fp64(ahead.k[s], magnitudes), in_fp64(ahead.q[s], magnitudes));
        load(ahead, s, (done < depth ? k : next_k) + offset, q() + offset);
      }
    }
    values.store(own_.values);
    if (!magnitudes) return sizes.store(own_.sizes);
    On::sync_warp();
    for (int n = 0; n < kLanes && lane() < block_.rows; ++n)
      scores[n * block_.rows + lane()].size = own_.values[n][lane()];
    On::sync_warp();
  }

  /// `first` counts from the block's first key.
  ORACLE_DEVICE void score_row(int first, bool tf32, Pair* scores, Mass& mass) {
    const RowRule& rule = query_.rule;
    const std::int64_t first_key = block_.first_key() + first;
    const double allowance = tf32_allowance(round_.tables.depth());
    const std::int64_t rows = block_.rows;
    Mass added;
    if (tf32 && query_.is_plain && rule.keys.begin <= first_key && first_key + kLanes <= rule.keys.end) {
      const Query query = query_;
      auto back = static_cast<double>(rule.alibi_position - first_key);
      ORACLE_NO_UNROLL
      for (int done = 0; done < kLanes; done += kAtOnce, back -= kAtOnce) {
        Pair made[kAtOnce];
        ORACLE_UNROLL
        for (int n = 0; n < kAtOnce; ++n) {
          const double dot = own_.values[done + n][lane()];
          const double scaled = query.rule.scale * dot;
          const double size = own_.sizes[done + n][lane()] * allowance;
          made[n] = {scaled * query.rule.temperature - query.rule.slope * std::abs(back - n),
                     query.bound.uncapped_error(dot, size, scaled, own_.keys[done + n].magnitudes)};
        }
        ORACLE_UNROLL
        for (int n = 0; n < kAtOnce; ++n) {
          scores[(done + n) * rows] = made[n];
          own_.values[done + n][lane()] = made[n].value;
          added.max = std::max(added.max, made[n].value);
        }
      }
      added.begin = first;
      added.end = first + kLanes;
    } else {
      ORACLE_NO_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        const double size = tf32 ? own_.sizes[n][lane()] * allowance : scores[n * rows].size;
        const Pair score = score_of(first_key + n, {own_.values[n][lane()], size}, own_.keys[n].magnitudes);
        scores[n * rows] = score;
        own_.values[n][lane()] = score.value;
        if (score.size != kHiddenKey) added.widen({first + n, first + n + 1, score.value});
      }
    }
    mass.raise(added);
    if (mass.max == -kInfinity) return;
    double sums[4] = {};
    ORACLE_UNROLL
    for (int n = 0; n < kLanes; ++n) sums[n % 4] += shared_.powers.exp(own_.values[n][lane()] - mass.max);
    mass.sum += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  /// Turns a dot product and its sum of magnitudes into a score and its error.
  ORACLE_DEVICE Pair score_of(std::int64_t key, const Pair& dot, const Magnitudes& k) const {
    const RequestEntry& request = round_.tables.requests[query_.id.request];
    const RowRule& rule = query_.rule;
    if (key < rule.keys.begin || key >= rule.keys.end) return {-kInfinity, kHiddenKey};
    const double bias = rule.bias_gain != 0 ? request.bias.at(query_.id.row, query_.id.head, key) : 0;
    if (bias == -kInfinity) return {-kInfinity, kHiddenKey};
    const double cap = request.setting.cap;
    const double capped = cap > 0 ? cap * std::tanh(rule.scale * dot.value / cap) : rule.scale * dot.value;
    const double distance = std::abs(static_cast<double>(rule.alibi_position - key));
    const double score = capped * rule.temperature - rule.slope * distance;
    return {score + bias,
            query_.bound.error(dot.value, dot.size, capped, k) + query_.bound.bias_error(score, bias)};
  }

  const Round& round_;
  std::int64_t index_;
  RowBlock block_;
  Shared& shared_;
  const Query& query_;
  typename Shared::OfWarp& own_;
};

/// Merges the partial softmaxes of each row. A thread block takes a block of rows, with four threads a row.
template <class On>
ORACLE_DEVICE void normalise(const Round& round) {
  const RowBlock& block = round.blocks[On::block()];
  const int row = On::thread() / kWarps;
  const int part = On::thread() % kWarps;
  const std::int64_t slot = On::block() * kTileRows + row;
  const Query& query = round.scratch.queries[slot];
  const auto both = [](Mass a, Mass b) {
    a.raise(b);
    b.raise(a);
    a.sum += b.sum;
    return a;
  };
  Mass mass;
  for (std::int64_t s = 0; s < block.stretches(); ++s)
    mass = both(mass, round.scratch.masses[(block.first_stretch + s) * kThreads + (part * kLanes + row)]);
  mass = Threads<On>::across(kWarps, mass, both);
  if (part != 0) return;
  mass.raise({.max = query.rule.sink});
  const double sum = mass.sum + std::exp(query.rule.sink - mass.max);
  const Softmax softmax{std::max(mass.end - mass.begin, 0), mass.max, std::log(sum)};
  round.scratch.normalised[slot] = {
      softmax,
      1 / sum,
      {round.tables.requests[query.id.request].setting, query.rule.slope, query.rule.descale.v, softmax}};
}

}  // namespace attnfuzz::oracle::gpu
