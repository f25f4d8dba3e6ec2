// What the GPU oracle's kernels are given. A problem is worked in rounds, each small enough that its scores
// fit in memory.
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
/// The steps of a product that a matrix unit takes at once.
inline constexpr int kSliceDepth = 8;
/// So many slices are loaded before they are needed.
inline constexpr int kSlicesAhead = 4;
inline constexpr int kTileDepth = kSlicesAhead * kSliceDepth;

/// A long row's first product is cut into stretches, and its second into segments, which run side by side.
inline constexpr int kStretchPanels = 8;
inline constexpr int kSegmentPanels = 16;
inline constexpr int kSegmentKeys = kSegmentPanels * kTileColumns;

/// So many threads share the end of a row.
inline constexpr int kFinishLanes = 8;

/// A number, and what the bound needs beside it.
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

/// A wanted row, in all heads. It holds what of its RowRule the request and the head do not decide.
struct Token {
  std::int64_t request = 0;
  std::int64_t row = 0;
  KeyRange keys;
  std::int64_t position = 0;
  double temperature = 1;
  double lse_slopes = 0;
};

/// Panels [begin, end) of one request and KV head.
struct KeySet {
  std::int64_t request = 0;
  int kv_head = 0;
  KeyRange panels;
  std::int64_t first_panel = 0;  ///< Among those of the round.
};

/// Up to kTileRows rows of one key set. They count through the tokens and, within a token, through the query
/// heads of the group.
struct RowBlock {
  std::int64_t key_set = 0;  ///< Among those of the round, as are all the firsts but the next.
  std::int64_t first_row = 0;
  int rows = 0;
  KeyRange panels;  ///< Those that hold a key that a row sees.
  std::int64_t first_stretch = 0;
  std::int64_t first_segment = 0;
  std::int64_t first_pair = 0;

  constexpr std::int64_t first_key() const { return panels.begin * kTileColumns; }
  constexpr std::int64_t keys() const { return panels.size() * kTileColumns; }
  /// Shorter rows gain little by summing magnitudes in TF32.
  constexpr bool is_long() const { return panels.size() > 2; }
  constexpr std::int64_t stretches() const { return ceil_div(panels.size(), kStretchPanels); }
  constexpr std::int64_t segments() const { return ceil_div(panels.size(), kSegmentPanels); }
};

/// Of one vector of Q, K or V.
struct alignas(16) Widened {
  Magnitudes magnitudes;
  int fits_tf32 = 1;  ///< Not a bool, whose padding would be copied byte by byte.
};

struct Query {
  RowId id;
  RowRule rule;
  ScoreBound bound;
  bool fits_tf32;
  bool is_plain;  ///< Without a cap or a dense mask.
};

/// Of some of a row's keys.
struct Mass {
  /// From the first visible one to the last, among those of the block.
  int begin = std::numeric_limits<int>::max();
  int end = 0;
  double max = -kInfinity;
  double sum = 0;  ///< Of e to each score less `max`.

  constexpr void widen(const Mass& other) {
    begin = std::min(begin, other.begin);
    end = std::max(end, other.end);
    max = std::max(max, other.max);
  }

  /// The same, and rescales the sum.
  ATTNFUZZ_ANYWHERE void raise(const Mass& other) {
    if (other.max > max) sum *= exponential(max - other.max);
    widen(other);
  }
};

struct Normalised {
  Softmax softmax;
  double share;    ///< One over the sum of the terms.
  RowBound bound;  ///< Has had no key yet.
};

/// A row's place in the order of reporting: its token's index times the query heads, plus its head.
using Place = std::uint64_t;
inline constexpr Place kNoPlace = std::numeric_limits<Place>::max();

struct Summary {
  Tally tally;
  Place first_wrong = kNoPlace;
};

/// What all rounds share.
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

/// A slot is a block's index times kTileRows, plus a row of it.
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

/// Rounds in different queues run side by side, so that the small kernels and the last blocks of one leave no
/// processor idle.
inline constexpr int kQueues = 2;

struct Round {
  Tables tables;
  Scratch scratch;
  const KeySet* key_sets = nullptr;
  std::int64_t key_set_count = 0;
  const RowBlock* blocks = nullptr;
  std::int64_t block_count = 0;
  // Either the first of these is null, or the other two are.
  Element* answers = nullptr;  ///< [slot, v_size + 1], the log-sum-exp last.
  Summary* summary = nullptr;
  RowNote* notes = nullptr;  ///< [place]
  int queue = 0;             ///< Below kQueues.
};

/// In the order in which they run.
enum class Kernel { widen_keys, widen_queries, score, normalise, weigh, finish };

constexpr RowId row_id(const Heads& heads, const Token* tokens, int kv_head, std::int64_t row) {
  const int group = heads.group();
  const Token& token = tokens[row / group];
  return {token.request, token.row, kv_head * group + static_cast<int>(row % group)};
}

}  // namespace attnfuzz::oracle::gpu
