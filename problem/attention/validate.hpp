#pragma once

#include <cstdint>

#include "problem/attention/call.hpp"
#include "problem/tensor/contract.hpp"

namespace attnfuzz {

/// The limits of a case, which docs/reference/case-format.md states.
namespace limits {
inline constexpr int kCalls = 256;
inline constexpr int kRequests = 1 << 20;
inline constexpr int kLength = 1 << 24;
inline constexpr int kHeads = 1 << 20;
inline constexpr int kPageSize = 1 << 20;
inline constexpr int kSplits = 1 << 16;
inline constexpr int kListWidth = 1 << 16;
inline constexpr int kListBlock = 1 << 12;
/// As a length, a page id or a slot, this leads far outside any buffer.
inline constexpr std::int32_t kHugeIndex = 0x7f7f7f7f;
inline constexpr int kProbes = 1024;
inline constexpr float kGain = 0x1p20F;
inline constexpr float kDescale = 0x1p20F;  ///< The smallest descale is its reciprocal.
inline constexpr float kBias = 0x1p14F;
inline constexpr std::int64_t kElements = std::int64_t{1} << 30;  ///< The used elements of one tensor.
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

/// Runs the checks that need no page table. The reader calls this before it builds a default table.
void validate_sizes(const Call& call, const std::string& path);

/// Runs all the checks on a call that shares its buffers with no other.
void validate_alone(const Call& call, const std::string& path);

/// Whether `next` could replay a graph captured for `first`: only lengths, pages and values may differ.
bool shares_graph(const Call& first, const Call& next);

}  // namespace attention
}  // namespace attnfuzz
