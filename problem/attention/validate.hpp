#pragma once

#include <cstdint>

#include "problem/attention/call.hpp"
#include "problem/tensor/contract.hpp"

namespace attnfuzz {

/// docs/reference/case-format.md states these.
namespace limits {
inline constexpr int kCalls = 256;
inline constexpr int kRequests = 1 << 20;
inline constexpr int kLength = 1 << 24;
inline constexpr int kHeads = 1 << 20;
inline constexpr int kPageSize = 1 << 20;
inline constexpr int kSplits = 1 << 16;
inline constexpr int kProbes = 1024;
inline constexpr float kGain = 0x1p20F;
inline constexpr float kDescale = 0x1p20F;  ///< And its reciprocal is the least.
inline constexpr float kBias = 0x1p14F;
inline constexpr std::int64_t kElements = std::int64_t{1} << 30;  ///< Of one tensor, unused ones apart.
inline constexpr std::int64_t kTableEntries = std::int64_t{1} << 24;
inline constexpr std::int64_t kSpan = std::int64_t{1} << 35;  ///< Elements from a buffer's start to its end.
inline constexpr std::int64_t kBufferBytes = std::int64_t{1} << 32;  ///< Memory that a buffer really takes.
}  // namespace limits

namespace attention {

/// An accuracy case needs this many calls. Each call halves the chance of a false alarm.
inline constexpr int kAccuracyCalls = 32;
/// Its largest KV length. Tensor cores truncate their sums, which adds a bias of its own to longer rows.
inline constexpr int kAccuracyKeys = 1024;
/// Its smallest KV length. With fewer keys, weights are often exact, so an ideal kernel's error says little.
inline constexpr int kFewestAccuracyKeys = 16;

/// The part of validation that page tables do not enter, for a reader that has yet to build them.
void validate_sizes(const Call& call, const std::string& path);

/// Whether `next` could replay a graph captured for `first`: only lengths, pages and values may differ.
bool shares_graph(const Call& first, const Call& next);

}  // namespace attention
}  // namespace attnfuzz
