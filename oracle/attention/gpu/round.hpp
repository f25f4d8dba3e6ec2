// The arguments of the GPU oracle's kernels. A problem runs in rounds, whose scores each fit in memory.
#pragma once

#include <cstdint>
#include <limits>

#include "oracle/attention/bound/score_bound.hpp"
#include "oracle/attention/cpu/exponential.hpp"
#include "oracle/attention/cpu/weighed_row.hpp"
#include "oracle/attention/judge.hpp"
#include "oracle/attention/statistical/screen.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::oracle::gpu {

inline constexpr int kLanes = 32;
inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kLanes;

/// Both products are made in tiles of this shape. A panel is the kTileColumns keys of one tile of scores.
inline constexpr int kTileRows = 32;
inline constexpr int kTileColumns = kWarps * kLanes;
/// A slice is the part of the summed axis that one mma instruction covers.
inline constexpr int kSliceDepth = 8;
/// This many slices are prefetched.
inline constexpr int kSlicesAhead = 4;
inline constexpr int kTileDepth = kSlicesAhead * kSliceDepth;

/// To spread a long row over blocks, its keys are cut into stretches for Q·K and into segments for P·V.
inline constexpr int kStretchPanels = 8;
inline constexpr int kSegmentPanels = 16;
inline constexpr int kSegmentKeys = kSegmentPanels * kTileColumns;

/// This many threads share each row in the finish kernel.
inline constexpr int kFinishLanes = 8;

/// A value, and the magnitude or error that the bound carries along with it.
struct alignas(16) Pair {
  double value;
  double size;
};

struct RequestEntry {
  Setting setting;
  TensorView q;
  TensorView k;
  TensorView v;
  TensorView bias;
  RequestOutputs outputs;
  std::int64_t kv_len = 0;
  std::int64_t first_slope = -1;  ///< In Tables::slopes; negative without ALiBi.
};

/// A wanted query token, with those parts of its RowRule that are the same in all heads.
struct Token {
  std::int64_t request = 0;
  std::int64_t row = 0;
  KeyRange keys;
  std::int64_t position = 0;
  double temperature = 1;
  double lse_slopes = 0;
};

/// The panels of keys that a round needs from one request and KV head.
struct KeySet {
  std::int64_t request = 0;
  int kv_head = 0;
  KeyRange panels;
  std::int64_t first_panel = 0;  ///< The index of its first panel among all panels of the round.
};

/// Up to kTileRows rows of one key set. Rows run through a group's query heads first, then the tokens.
struct RowBlock {
  std::int64_t key_set = 0;  ///< This and the `first_` indices count within the round, except `first_row`.
  std::int64_t first_row = 0;
  int rows = 0;
  KeyRange panels;  ///< The panels that hold a key that any of the rows sees.
  std::int64_t first_stretch = 0;
  std::int64_t first_segment = 0;
  std::int64_t first_pair = 0;

  constexpr std::int64_t first_key() const { return panels.begin * kTileColumns; }
  constexpr std::int64_t keys() const { return panels.size() * kTileColumns; }
  /// Only long rows sum their magnitudes in TF32, since shorter ones would gain little.
  constexpr bool is_long() const { return panels.size() > 2; }
  constexpr std::int64_t stretches() const { return ceil_div(panels.size(), kStretchPanels); }
  constexpr std::int64_t segments() const { return ceil_div(panels.size(), kSegmentPanels); }
};

/// The summary of one vector of Q, K or V, which is computed while the vector is widened to fp32.
struct alignas(16) Widened {
  Magnitudes magnitudes;
  int fits_tf32 = 1;  ///< This is an int, because a bool's padding would be copied byte by byte.
};

struct Query {
  RowId id;
  RowRule rule;
  ScoreBound bound;
  bool fits_tf32;
  bool is_plain;  ///< The row has no soft cap and no dense mask.
};

/// The running softmax over some of a row's keys.
struct Mass {
  /// The range from the first visible key to the last, counted from the block's first key.
  int begin = std::numeric_limits<int>::max();
  int end = 0;
  double max = -kInfinity;
  double sum = 0;  ///< The sum of e^(score - max).

  constexpr void widen(const Mass& other) {
    begin = std::min(begin, other.begin);
    end = std::max(end, other.end);
    max = std::max(max, other.max);
  }

  /// Works as widen() does, and also rescales the sum to the new maximum.
  ATTNFUZZ_ANYWHERE void raise(const Mass& other) {
    if (other.max > max) sum *= exponential(max - other.max);
    widen(other);
  }
};

struct Normalised {
  Softmax softmax;
  double share;    ///< The reciprocal of the softmax denominator.
  RowBound bound;  ///< No key has been added to it yet.
};

/// A row's place in the order of reporting: its token's index times the query heads, plus its head.
using Place = std::uint64_t;
inline constexpr Place kNoPlace = std::numeric_limits<Place>::max();

struct Summary {
  Tally tally;
  Place first_wrong = kNoPlace;
};

/// The data that all rounds share.
struct Tables {
  Heads heads;
  double scale = 1;
  const RequestEntry* requests = nullptr;
  const Token* tokens = nullptr;
  const float* slopes = nullptr;
  const float* sinks = nullptr;       ///< Null for none.
  const Descale* descales = nullptr;  ///< [request, KV head], or null for none.
  const Place* left_out = nullptr;
  int left_out_count = 0;

  /// The widths of widened Q and K, and of V, padded with zeros.
  constexpr int depth() const { return static_cast<int>(round_up(heads.qk_size, kTileDepth)); }
  constexpr int width() const { return static_cast<int>(round_up(heads.v_size, kLanes)); }
  constexpr int slabs() const { return static_cast<int>(ceil_div(heads.v_size, kTileColumns)); }
};

/// A slot numbers a row within the round: it is the block's index times kTileRows, plus the row in the block.
struct Scratch {
  float* k = nullptr;          ///< [32 keys, depth, key]
  float* v = nullptr;          ///< [key, width]; a vector that is not finite is zeros, as in KeyCache.
  Widened* k_facts = nullptr;  ///< [key]
  Widened* v_facts = nullptr;
  float* q = nullptr;             ///< [block, depth, line]; see row_on_line.
  Query* queries = nullptr;       ///< [slot]
  Pair* scores = nullptr;         ///< Per block [key, row]: the score and its error.
  int* stretch_owners = nullptr;  ///< [stretch]: the index of its block.
  int* segment_owners = nullptr;
  Mass* masses = nullptr;            ///< [stretch, warp, row]
  Normalised* normalised = nullptr;  ///< [slot]
  Pair* parts = nullptr;             ///< [segment, row, width]: the output and its spread.
  KeySums* part_sums = nullptr;      ///< [segment, warp, row]
};

/// Rounds in different queues overlap, to keep the GPU busy during a round's small kernels and last wave.
inline constexpr int kQueues = 2;

struct Round {
  Tables tables;
  Scratch scratch;
  const KeySet* key_sets = nullptr;
  std::int64_t key_set_count = 0;
  const RowBlock* blocks = nullptr;
  std::int64_t block_count = 0;
  // evaluate() sets only `answers`, and count() sets only `summary` and `notes`.
  Element* answers = nullptr;  ///< [slot, v_size + 1], the log-sum-exp last.
  Summary* summary = nullptr;
  RowNote* notes = nullptr;  ///< [place]
  int queue = 0;             ///< Below kQueues.
};

/// The kernels of a round, in the order in which they run.
enum class Kernel { widen_keys, widen_queries, score, normalise, weigh, finish };

constexpr RowId row_id(const Heads& heads, const Token* tokens, int kv_head, std::int64_t row) {
  const int group = heads.group();
  const Token& token = tokens[row / group];
  return {token.request, token.row, kv_head * group + static_cast<int>(row % group)};
}

}  // namespace attnfuzz::oracle::gpu
