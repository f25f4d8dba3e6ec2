#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "problem/tensor/dtype.hpp"

namespace attnfuzz::oracle {

/// The summary of one vector of Q, K or V that the bound uses.
struct Magnitudes {
  float largest = 0;  ///< Infinite if an element is infinite or NaN.
  int nonzero = 0;
  int subnormal = 0;  ///< The count of elements that are subnormal in the tensor's own type.
};

// This compares bit patterns, since integer reductions vectorise. They order as magnitudes do, with NaN last.
inline Magnitudes magnitudes_of(std::span<const float> vector, Dtype dtype) {
  constexpr std::int32_t kInfinityBits = 0x7f800000;
  const auto normal_bits = std::bit_cast<std::int32_t>(static_cast<float>(smallest_normal(dtype)));
  std::int32_t largest = 0;
  int nonzero = 0;
  int normal = 0;
  for (const float element : vector) {
    const std::int32_t bits = std::bit_cast<std::int32_t>(element) & 0x7fffffff;
    largest = std::max(largest, bits);
    nonzero += bits != 0 ? 1 : 0;
    normal += bits >= normal_bits ? 1 : 0;
  }
  return {std::bit_cast<float>(std::min(largest, kInfinityBits)), nonzero, nonzero - normal};
}

}  // namespace attnfuzz::oracle
