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

/// The part of validation that page tables do not enter, for a reader that has yet to build them.
void validate_sizes(const Call& call, const std::string& path);

/// Whether `next` could replay a graph captured for `first`: only lengths, pages and values may differ.
bool shares_graph(const Call& first, const Call& next);

}  // namespace attention
}  // namespace attnfuzz
