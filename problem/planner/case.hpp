// A batch for a planner to split, and a planner's answer, as plain data. See docs/batch-splitting.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnfuzz {

/// With no scheduled token it is padding, and its other lengths are stale.
struct SplitRequest {
  int scheduled = 0;  ///< Its tokens in this step: q_len.
  int computed = 0;   ///< Its tokens from earlier steps, so that kv_len is computed + scheduled.
  int prompt = 0;     ///< It is still in its prompt while `computed` is less.

  bool operator==(const SplitRequest&) const = default;
};

struct SplitCase {
  int threshold = 1;
  bool uniform = false;
  bool short_extends_as_decodes = true;  ///< If off, no request that is still in its prompt is a decode.
  bool reorder = false;                  ///< If off, the planner must take the batch as it is ordered.
  std::vector<SplitRequest> requests;
  int padding_tokens = 0;  ///< Packed rows after the last request's.
  std::vector<int> cuts;   ///< Where micro-batches meet, in packed tokens of the planned order.

  /// Without the padding tokens.
  std::int64_t real_tokens() const;
  bool operator==(const SplitCase&) const = default;
};

/// Consecutive requests of the planned order, and their packed tokens.
struct SplitPart {
  int requests = 0;
  int tokens = 0;

  bool operator==(const SplitPart&) const = default;
};

struct ThreeWay {
  SplitPart decodes;
  SplitPart extends;
  SplitPart prefills;

  bool operator==(const ThreeWay&) const = default;
};

/// What a micro-batch has of one request. Pieces with no token may be listed or not.
struct SplitPiece {
  int request = 0;  ///< Its slot in the planned order.
  int q_len = 0;
  int kv_len = 0;

  bool operator==(const SplitPiece&) const = default;
};

/// What a planner answers. It may hold anything.
struct SplitPlan {
  std::vector<int> order;  ///< order[slot] is the index in the case of the request in that slot.
  SplitPart decodes;
  SplitPart prefills;
  std::optional<ThreeWay> three_way;
  std::optional<std::vector<std::vector<SplitPiece>>> micro_batches;  ///< One more than the case has cuts.

  bool operator==(const SplitPlan&) const = default;
};

namespace limits {
inline constexpr int kSplitRequests = 1 << 20;
inline constexpr int kSplitLength = 1 << 24;  ///< Of the threshold, and of each length of a request.
inline constexpr int kSplitTokens = 1 << 30;  ///< Of the batch, with its padding.
inline constexpr int kSplitCuts = 1 << 16;
}  // namespace limits

/// Throws an Error that names the field under `path` if the case is impossible or past a limit. Cuts must
/// rise, strictly inside the padded tokens. Engines pad after they reorder, so with `reorder` a padding
/// request has nothing computed.
void validate(const SplitCase& c, const std::string& path);

bool is_valid(const SplitCase& c);

/// One line, such as "3 requests, scheduled [1, 3, 3], computed [9, 4, 0], prompt [9, 4, 3], threshold 3".
std::string describe(const SplitCase& c);

}  // namespace attnfuzz
