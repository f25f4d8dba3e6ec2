// What the warps of a block share.
//
// One block stays on each multiprocessor and takes tile after tile. Its first warpgroup has a warp each to
// choose tiles and to load Q, K and V. Every other warpgroup computes 64 rows.
#pragma once

#include "../src/tiles.hpp"
#include "products.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

constexpr int kWarpgroupSize = 4 * kWarpSize;
constexpr int kKeys = 128;  ///< Of a step.
constexpr int kRun = 16;    ///< The keys of a bulk copy, which must lie on one page.

/// Heads smaller than kColumns are padded with zeros.
template <class ElementType, int kColumnCount>
struct Shape {
  using Element = ElementType;
  static constexpr int kColumns = kColumnCount;
  /// Those that compute. With 64 columns, a softmax takes as long as the products of two others.
  static constexpr int kWarpgroups = kColumns == 64 ? 3 : 2;
  static constexpr int kRows = 64 * kWarpgroups;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  static constexpr int kStages = 256 / kColumns;
  static constexpr int kLoaderRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kComputeRegisters = kWarpgroups == 2 ? 232 : 160;
};

struct Source {
  CUtensorMap map;
  bool has_map;  ///< Otherwise every key is copied on its own.
};

struct Parameters {
  Source k;
  Source v;
  Call call;
  /// Tiles handed out beyond each block's first, or null if blocks take fixed turns.
  unsigned long long* taken;
  int heads_together;  ///< The KV heads, counted over all requests, whose tiles are interleaved.
  float exp_gain;      ///< From a dot product to the power of 2 from which the cap's tanh is made.
};

struct Work {
  Tile tile;  ///< Without rows after the last.
  Span keys;

  /// Steps start at a multiple of kRun, so that runs do not straddle pages. A tile without keys has one step.
  SIMT_DEVICE int first_key() const { return keys.begin < keys.end ? keys.begin / kRun * kRun : keys.end; }
};

template <class S>
struct Shared {
  using Queries = Panels<typename S::Element, S::kRows, S::kColumns>;
  using Keys = Panels<typename S::Element, kKeys, S::kColumns>;

  // Of this tile and the next. At its end, the output passes through a tile's Q.
  Queries q[2];
  Keys k[S::kStages];
  Keys v[S::kStages];
  Work work[2];
  // Also of the tile after those, so that its Q can be loaded as soon as there is room.
  Row rows[3][S::kRows];
  int64_t q_offsets[3][S::kRows];
  int64_t out_offsets[3][S::kRows];

  Ring<2, kWarpSize> work_ring;
  Barrier q_loaded[2];
  Ring<S::kStages, 1> k_ring;
  Ring<S::kStages, 1> v_ring;

  SIMT_DEVICE void set_up() {
    constexpr int kComputeWarps = 4 * S::kWarpgroups;
    work_ring.set_up(kComputeWarps + 3);
    for (Barrier& barrier : q_loaded) barrier.expect_arrivals(kWarpSize);
    k_ring.set_up(kComputeWarps);
    v_ring.set_up(kComputeWarps);
    publish_to_async_units();
  }

  /// The shuffle tells the compiler that all lanes have the same.
  SIMT_DEVICE Work wait_for_work(unsigned turn) {
    work_ring.wait_for_contents(turn);
    return simt::shuffle(work[turn % 2], 0);
  }
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
