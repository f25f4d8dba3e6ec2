// Emulates warp shuffles and ldmatrix.
#include <bit>
#include <cstring>

#include "quads.hpp"
#include "warp_operations.hpp"

namespace attnfuzz::simt::cpu {
namespace {

/// A fragment is four 8 x 8 matrices of 16-bit elements. Lane 8 * i + r addresses row r of matrix i.
constexpr int kMatrixSide = 8;

using Row = std::uint16_t __attribute__((vector_size(16)));

Quad row_of(const Lanes& lanes, int matrix, int row, std::ptrdiff_t fragment) {
  return load_quad(static_cast<const void* const*>(lanes[matrix * kMatrixSide + row].first)[fragment]);
}

/// Lane 4 * r + w gets word w of row r of each matrix.
void load_straight(const Lanes& lanes, int count) {
  for (int row = 0; row < kMatrixSide; ++row) {
    for (int fragment = 0; fragment < count; ++fragment) {
      Quad quads[4];
      for (int matrix = 0; matrix < 4; ++matrix) quads[matrix] = row_of(lanes, matrix, row, fragment);
      transpose(quads);
      for (int word = 0; word < 4; ++word) store_quad(lanes[4 * row + word].result, fragment, quads[word]);
    }
  }
}

/// Lane 4 * c + w gets column c of rows 2 * w and 2 * w + 1 of each matrix.
void load_transposed(const Lanes& lanes, int count) {
  for (int word = 0; word < 4; ++word) {
    for (int fragment = 0; fragment < count; ++fragment) {
      Quad left[4];
      Quad right[4];
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto even = std::bit_cast<Row>(row_of(lanes, matrix, 2 * word, fragment));
        const auto odd = std::bit_cast<Row>(row_of(lanes, matrix, 2 * word + 1, fragment));
        left[matrix] = std::bit_cast<Quad>(__builtin_shufflevector(even, odd, 0, 8, 1, 9, 2, 10, 3, 11));
        right[matrix] = std::bit_cast<Quad>(__builtin_shufflevector(even, odd, 4, 12, 5, 13, 6, 14, 7, 15));
      }
      transpose(left);
      transpose(right);
      for (int column = 0; column < 4; ++column) {
        store_quad(lanes[4 * column + word].result, fragment, left[column]);
        store_quad(lanes[4 * (column + 4) + word].result, fragment, right[column]);
      }
    }
  }
}

}  // namespace

void shuffle_lanes(const Lanes& lanes, int bytes) {
  // Copy word by word, because a real call of memcpy would go through AddressSanitizer's slow replacement.
  for (int i = 0; i < bytes; i += 4) {
    for (const Operands& lane : lanes) {
      const auto* source = static_cast<const std::byte*>(lanes[lane.number & (kWarpSize - 1)].first);
      std::memcpy(static_cast<std::byte*>(lane.result) + i, source + i, 4);
    }
  }
}

void load_lane_matrices(const Lanes& lanes, int count, bool transposed) {
  if (transposed) return load_transposed(lanes, count);
  load_straight(lanes, count);
}

}  // namespace attnfuzz::simt::cpu
