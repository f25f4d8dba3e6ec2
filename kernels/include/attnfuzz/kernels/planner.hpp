// Plans a serving step on the host: which requests are decodes, in what order, and in which micro-batches.
// Link attnfuzz::planner, or either kernel library. See docs/reference/planner.md.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attnfuzz/kernels/attention.hpp"

namespace attnfuzz::kernels {

/// Integers in host memory.
using Ints = std::span<const std::int32_t>;

/// A value, or a refusal and an empty value.
template <class T>
struct [[nodiscard]] Expected {
  Status status;
  T value{};

  bool ok() const { return status.ok(); }
};

/// The half-open range [begin, end).
struct Range {
  int begin = 0;
  int end = 0;

  bool operator==(const Range&) const = default;
};

/// One step of a batch. A request with no scheduled token is padding, whatever its other lengths hold.
struct Schedule {
  Ints scheduled;          ///< Each request's tokens in this step: its q_len.
  Ints computed;           ///< Its tokens from earlier steps, so that kv_len is computed + scheduled.
  Ints prompt;             ///< The length of its prompt.
  int padding_tokens = 0;  ///< Packed rows after the last request's.

  bool in_prompt(std::size_t i) const { return scheduled[i] > 0 && computed[i] < prompt[i]; }
};

struct SplitRules {
  int threshold = 1;     ///< The most tokens that a decode may have.
  bool uniform = false;  ///< All decodes must have the same length, except for padding requests.
  /// If off, a request that is still in its prompt is a prefill however short it is.
  bool short_extends_as_decodes = true;
};

/// Consecutive requests and their packed tokens. Padding tokens count in the last part that has a request.
struct Part {
  int requests = 0;
  int tokens = 0;

  bool operator==(const Part&) const = default;
};

struct TwoWaySplit {
  Part decodes;
  Part prefills;
};

struct ThreeWaySplit {
  Part decodes;
  Part extends;
  Part prefills;
};

/// A range of packed tokens as a batch of its own, in which every token keeps its position.
struct MicroBatch {
  Range tokens;
  Range requests;  ///< From the first to the last that has a token in the range.
  std::vector<std::int32_t> q_lens;
  std::vector<std::int32_t> kv_lens;  ///< Each excludes its request's tokens after the range.
};

/// Returns the most rows that a decode may have: `base`, or what speculation needs if that is more.
Expected<int> decode_threshold(int base, int speculative_tokens, bool parallel_drafting = false);

/// Returns `order`, where order[slot] is the request that moves to that slot. Decodes come first, then short
/// extends, long extends, and requests with no context. A request that is already in its region stays.
Expected<std::vector<std::int32_t>> reorder_batch(const Schedule& schedule, int threshold);

/// Splits the batch where its leading decodes end.
Expected<TwoWaySplit> split_batch(const Schedule& schedule, const SplitRules& rules);

/// Extends start at the first request over the threshold, and prefills at the first such with no context.
Expected<ThreeWaySplit> split_three_ways(const Schedule& schedule, int threshold);

/// Returns the cu_seqlens of a range of requests, rebased to start at 0.
Expected<std::vector<std::int32_t>> slice_requests(Ints cu_seqlens, Range requests);

/// The range may start or end inside a request, or among the padding tokens after the last.
Expected<MicroBatch> slice_tokens(Ints q_lens, Ints kv_lens, Range tokens, int padding_tokens = 0);

/// Cuts the batch at packed token indices, which must not decrease. It returns cuts.size() + 1 micro-batches.
Expected<std::vector<MicroBatch>> cut_batch(Ints q_lens, Ints kv_lens, Ints cuts, int padding_tokens = 0);

/// The first axis of [tokens, heads, columns].
struct TokenAxis {
  int tokens = 0;
  std::int64_t token_stride = 0;
};

/// The first two axes of [requests, q_len, heads, columns].
struct QueryAxes {
  int requests = 0;
  int q_len = 0;
  std::int64_t request_stride = 0;
  std::int64_t token_stride = 0;
};

/// Views the same memory with a q_len axis. Lengths must be equal, except for empty requests at the end, and
/// `packed` must have q_len tokens for each request, empty or not.
Expected<QueryAxes> add_query_axis(TokenAxis packed, Ints q_lens);

/// The inverse of add_query_axis. It refuses strides that would require a copy.
Expected<TokenAxis> drop_query_axis(QueryAxes axes);

/// Every member except `order` describes the batch after it has been reordered.
struct BatchPlan {
  std::vector<std::int32_t> order;
  bool moved = false;
  TwoWaySplit split;
  ThreeWaySplit three_way;
  std::vector<MicroBatch> micro_batches;
};

/// Reorders the batch if asked, computes the two-way and three-way splits, and cuts it into micro-batches.
Expected<BatchPlan> plan_batch(const Schedule& schedule, const SplitRules& rules, bool reorder,
                               Ints cuts = {});

}  // namespace attnfuzz::kernels
