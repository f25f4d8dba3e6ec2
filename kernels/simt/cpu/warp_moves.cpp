// Shuffles and ldmatrix.
#include <cstring>

#include "warp_operations.hpp"

namespace attnfuzz::simt::cpu {
namespace {

constexpr int kSide = 8;

/// An 8 by 8 matrix of 16-bit elements. In memory order, lane i's word is the i-th.
struct Matrix {
  std::uint16_t at[kSide][kSide];
};

Matrix transpose(const Matrix& matrix) {
  Matrix result;
  for (int row = 0; row < kSide; ++row) {
    for (int column = 0; column < kSide; ++column) result.at[row][column] = matrix.at[column][row];
  }
  return result;
}

}  // namespace

void shuffle_lanes(const Lanes& lanes, int bytes) {
  for (const Operands& lane : lanes) {
    const auto* source = static_cast<const std::byte*>(lanes[lane.number & (kWarpSize - 1)].first);
    // By words, since a call of memcpy would go through AddressSanitizer's slow replacement.
    for (int i = 0; i < bytes; i += 4) std::memcpy(static_cast<std::byte*>(lane.result) + i, source + i, 4);
  }
}

void load_lane_matrices(const Lanes& lanes, int count, bool transposed) {
  for (std::ptrdiff_t fragment = 0; fragment < count; ++fragment) {
    Matrix matrices[4];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const void* row = static_cast<const void* const*>(lanes[lane].first)[fragment];
      std::memcpy(matrices[lane / kSide].at[lane % kSide], row, sizeof(Matrix) / kSide);
    }
    if (transposed) {
      for (Matrix& matrix : matrices) matrix = transpose(matrix);
    }
    for (std::size_t lane = 0; lane < kWarpSize; ++lane) {
      auto* words = static_cast<std::uint32_t*>(lanes[lane].result) + 4 * fragment;
      for (int i = 0; i < 4; ++i) std::memcpy(words + i, &matrices[i].at[lane / 4][lane % 4 * 2], 4);
    }
  }
}

}  // namespace attnfuzz::simt::cpu
