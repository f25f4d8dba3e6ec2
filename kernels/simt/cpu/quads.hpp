// Vectors of four 32-bit words, which is both a lane's share of a fragment and a width that every CPU has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace attnfuzz::simt::cpu {

using Quad = std::uint32_t __attribute__((vector_size(16)));

/// Loads the `index`-th 16 bytes from `base`, which need not be aligned.
[[gnu::always_inline]] inline Quad load_quad(const void* base, std::ptrdiff_t index = 0) {
  Quad quad;
  std::memcpy(&quad, static_cast<const std::byte*>(base) + index * sizeof quad, sizeof quad);
  return quad;
}

[[gnu::always_inline]] inline void store_quad(void* base, std::ptrdiff_t index, Quad quad) {
  std::memcpy(static_cast<std::byte*>(base) + index * sizeof quad, &quad, sizeof quad);
}

[[gnu::always_inline]] inline Quad low_halves(Quad a, Quad b) {
  return __builtin_shufflevector(a, b, 0, 1, 4, 5);
}
[[gnu::always_inline]] inline Quad high_halves(Quad a, Quad b) {
  return __builtin_shufflevector(a, b, 2, 3, 6, 7);
}

/// Afterwards, the i-th quad holds the i-th word of each.
[[gnu::always_inline]] inline void transpose(Quad (&quads)[4]) {
  const Quad low_01 = __builtin_shufflevector(quads[0], quads[1], 0, 4, 1, 5);
  const Quad low_23 = __builtin_shufflevector(quads[2], quads[3], 0, 4, 1, 5);
  const Quad high_01 = __builtin_shufflevector(quads[0], quads[1], 2, 6, 3, 7);
  const Quad high_23 = __builtin_shufflevector(quads[2], quads[3], 2, 6, 3, 7);
  quads[0] = low_halves(low_01, low_23);
  quads[1] = high_halves(low_01, low_23);
  quads[2] = low_halves(high_01, high_23);
  quads[3] = high_halves(high_01, high_23);
}

}  // namespace attnfuzz::simt::cpu
