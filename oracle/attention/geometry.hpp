// The position of a query row and the range of keys that it sees, as the fp64 oracles compute them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "oracle/attention/inputs.hpp"

namespace attnfuzz::oracle {

/// Keys [begin, end).
struct KeyRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  constexpr std::int64_t size() const { return end - begin; }
  constexpr bool empty() const { return begin == end; }
  bool operator==(const KeyRange&) const = default;
};

/// The shortest range that holds both.
inline KeyRange hull(const KeyRange& a, const KeyRange& b) {
  if (a.empty()) return b;
  if (b.empty()) return a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

inline std::int64_t position(const Options& options, const RequestInputs& request, std::int64_t row) {
  return row + (options.alignment == Alignment::bottom_right ? request.kv_len - request.q_len : 0);
}

/// The keys that the causal mask, windows and chunks leave visible. Neither end decreases as `row` increases.
inline KeyRange visible(const Options& options, const RequestInputs& request, std::int64_t row) {
  const std::int64_t own = position(options, request, row);
  const std::int64_t right = options.causal ? 0 : options.window_right;
  std::int64_t begin = options.window_left < 0 ? 0 : own - options.window_left;
  std::int64_t end = right < 0 ? request.kv_len : own + right + 1;
  if (options.chunk > 0) {
    if (own < 0) return {};
    const std::int64_t start = own / options.chunk * options.chunk;
    begin = std::max(begin, start);
    end = std::min(end, start + options.chunk);
  }
  return {std::clamp<std::int64_t>(begin, 0, request.kv_len),
          std::clamp<std::int64_t>(end, 0, request.kv_len)};
}

inline double temperature_factor(const Options& options, std::int64_t own) {
  if (options.temperature_len <= 0 || own <= options.temperature_len) return 1;
  return std::log2(static_cast<double>(own)) / std::log2(options.temperature_len);
}

}  // namespace attnfuzz::oracle
