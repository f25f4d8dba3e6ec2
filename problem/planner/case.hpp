// A batch for a planner to split, and a planner's answer, as plain data. See docs/reference/planner.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "problem/result/scope.hpp"

namespace attnfuzz::planner {

/// A request with no scheduled token is padding, and its other lengths are stale.
struct SplitRequest {
  int scheduled = 0;  ///< Its tokens in this step: q_len.
  int computed = 0;   ///< Its tokens from earlier steps, so that kv_len is computed + scheduled.
  int prompt = 0;     ///< It is still in its prompt while `computed` is less.

  bool operator==(const SplitRequest&) const = default;
};

struct Case {
  int threshold = 1;
  bool uniform = false;
  bool short_extends_as_decodes = true;  ///< If this is off, a request in its prompt is never a decode.
  bool reorder = false;                  ///< If this is off, the planner must keep the batch's order.
  std::vector<SplitRequest> requests;
  int padding_tokens = 0;  ///< Packed rows after the last request's.
  std::vector<int> cuts;   ///< The micro-batch boundaries, as token indices in the planned order.

  /// Counts the scheduled tokens, without the padding tokens.
  std::int64_t real_tokens() const;
  bool operator==(const Case&) const = default;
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

/// The part of one request that is in a micro-batch. Pieces with no token may be listed or left out.
struct SplitPiece {
  int request = 0;  ///< Its slot in the planned order.
  int q_len = 0;
  int kv_len = 0;

  bool operator==(const SplitPiece&) const = default;
};

/// A planner's answer. It is unchecked, so it may hold anything.
struct SplitPlan {
  std::vector<int> order;  ///< order[slot] is the index in the case of the request in that slot.
  SplitPart decodes;
  SplitPart prefills;
  std::optional<ThreeWay> three_way;
  std::optional<std::vector<std::vector<SplitPiece>>> micro_batches;  ///< One more than the case has cuts.

  bool operator==(const SplitPlan&) const = default;
};

inline constexpr int kSplitRequests = 1 << 20;
inline constexpr int kSplitLength = 1 << 24;  ///< The limit on the threshold and on a request's lengths.
inline constexpr int kSplitTokens = 1 << 30;  ///< The limit on a batch's tokens, with its padding.
inline constexpr int kSplitCuts = 1 << 16;

/// A planner has every feature that it does not list under "without".
struct Contract : BasicContract {
  Contract() { features = kPlannerFeatures; }
};

struct Operation {
  using Case = planner::Case;
  using Contract = planner::Contract;
  static constexpr OperationInfo kInfo{.subject = "a planner",
                                       .case_key = "split",
                                       .marker = Feature::planner,
                                       .features = kPlannerFeatures,
                                       .expected = kPlannerFeatures,
                                       .fuzz_target = "batch-split",
                                       .judged = "plan",
                                       .has_tensors = false};
};

// problem/case.hpp and problem/contract.hpp describe these.
void members(Members& root, Case& c);
void validate(const Case& c);
bool is_valid(const Case& c);
Features features_used(const Case& c);
inline std::int64_t work_of(const Case& /*c*/) { return 0; }
inline std::vector<CallSizes> sizes_of(const Case& c) {
  return {{std::ssize(c.requests), std::ssize(c.requests)}};
}
std::vector<std::string> describe(const Case& c);
void members(Members& m, Contract& contract);
Violation violation(const Contract& contract, const Case& c);
Exclusions exclusions_of(const Contract& stated, const Contract& found);

}  // namespace attnfuzz::planner
