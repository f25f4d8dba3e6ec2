#pragma once

#include <cstdint>

namespace attnfuzz {

/// The increment of SplitMix64: 2^64 divided by the golden ratio.
inline constexpr std::uint64_t kGoldenStep = 0x9e3779b97f4a7c15U;

/// The finaliser of SplitMix64.
constexpr std::uint64_t mix_bits(std::uint64_t x) {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

}  // namespace attnfuzz
