// The shared memory of the kernel for absorbed MLA, in which V is the first 512 of K's 576 columns.
//
// A block computes 64 rows with four warpgroups. The first loads keys, the second turns them into weights,
// and each of the others sums 256 columns of V. A step's keys are cut into two halves, one for each of those,
// and a tail of 64 columns that only the scores need. Once they are done, the weights replace the tail.
#pragma once

#include "../output.hpp"
#include "../source.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent {

constexpr int kRows = 64;
constexpr int kKeys = 64;
constexpr int kHalfColumns = 256;
constexpr int kTailColumn = 2 * kHalfColumns;
/// Shared memory holds the keys of two and a half steps, because Q's first half stays in registers.
constexpr int kHalfSlots = 5;
constexpr int kTailSlots = 3;

using Half = Panels<kKeys, kHalfColumns>;
using Tail = Panels<kKeys, 64>;
using Queries = Panels<kRows, kHalfColumns + Tail::kColumns>;

/// Named barriers. __syncthreads uses barrier 0.
constexpr int kAmongScorers = 1;
constexpr int kFactorsReady = 2;

/// What one block works on.
struct Piece {
  Tile tile;  ///< If it has no rows, the block has nothing to do.
  Span keys;  ///< With a list, these count its entries.
  int split;

  /// Steps start at a multiple of kRun, so that a warp's keys do not straddle pages.
  SIMT_DEVICE int first_key() const { return keys.begin & -kRun; }
  SIMT_DEVICE int steps() const {
    return keys.begin < keys.end ? divide_up(keys.end - first_key(), kKeys) : 0;
  }
};

/// `Keys` extends Piece with a way to find its keys.
template <class Keys>
struct Shared {
  Half halves[kHalfSlots];  ///< Step n has turns 2n and 2n + 1.
  Tail tails[kTailSlots];
  union {
    Queries q;  ///< The columns from kHalfColumns on.
    struct {
      Staged staged[8];
      float factors[kRows];
    } end;
  };
  Row rows[kRows];
  float rescales[kTailSlots][kRows];  ///< What a row's sums are multiplied by before a step is added.
  alignas(8) std::uint16_t valid[kTailSlots][kKeys / 16];  ///< A bit for each key that was loaded.
  Keys piece;

  Ring<kHalfSlots, 1> half_ring;
  Ring<kTailSlots, 1> tail_ring;
  Barrier scored[kTailSlots];  ///< A step's dot products are done, or there is no such step.
  Barrier weighed[kTailSlots];

  SIMT_DEVICE void set_up() {
    half_ring.set_up(4, 4);
    tail_ring.set_up(8, 4);
    for (Barrier& barrier : scored) barrier.expect_arrivals(4);
    for (Barrier& barrier : weighed) barrier.expect_arrivals(4);
  }
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::latent
