// Arithmetic for sizes that come from files. It saturates, so a huge size is refused and cannot wrap around.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

namespace attnfuzz {

inline constexpr std::int64_t kSaturated = std::int64_t{1} << 60;

/// The product of non-negative factors, or kSaturated if that is less.
inline std::int64_t saturating_product(std::initializer_list<std::int64_t> factors) {
  std::int64_t product = 1;
  for (const std::int64_t factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product) || product > kSaturated) product = kSaturated;
  }
  return product;
}

/// Both terms must lie in [0, kSaturated].
inline std::int64_t saturating_sum(std::int64_t a, std::int64_t b) { return std::min(a + b, kSaturated); }

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }

}  // namespace attnfuzz
