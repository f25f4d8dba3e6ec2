// The shape, parameters and shared memory of a thread block.
//
// One persistent block runs on each multiprocessor, and processes tile after tile. In its first warpgroup,
// one warp chooses tiles and the other three load Q, K and V. Each further warpgroup computes 64 rows.
#pragma once

#include "../src/tiles.hpp"
#include "products.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper {

constexpr int kWarpgroupSize = 4 * kWarpSize;
constexpr int kKeys = 128;  ///< The keys in one step of the main loop.
constexpr int kRun = 16;    ///< The keys in a run, which is one bulk copy and must lie on one page.

/// Heads smaller than kColumns are padded with zeros.
template <class ElementType, int kColumnCount>
struct Shape {
  using Element = ElementType;
  static constexpr int kColumns = kColumnCount;
  /// The warpgroups that compute. At 64 columns one's softmax lasts as long as the products of two others.
  static constexpr int kWarpgroups = kColumns == 64 ? 3 : 2;
  static constexpr int kRows = 64 * kWarpgroups;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  static constexpr int kStages = 256 / kColumns;
  static constexpr int kLoaderRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kComputeRegisters = kWarpgroups == 2 ? 232 : 160;
};

struct Source {
  CUtensorMap map;
  bool has_map;  ///< Without a tensor map, each key is copied separately with cp.async.
};

struct Parameters {
  Source k;
  Source v;
  Call call;
  /// Counts the tiles handed out after each block's first. If it is null, blocks follow a fixed schedule.
  unsigned long long* taken;
  int heads_together;  ///< How many (request, KV head) pairs have their tiles interleaved.
  float exp_gain;      ///< The cap's tanh is computed from 2^(dot product * exp_gain).
};

struct Work {
  Tile tile;  ///< A tile without rows marks the end of the work.
  Span keys;

  /// Steps start at a multiple of kRun, so that runs do not straddle pages. A tile without keys has one step.
  SIMT_DEVICE int first_key() const { return keys.begin < keys.end ? keys.begin / kRun * kRun : keys.end; }
};

template <class S>
struct Shared {
  using Queries = Panels<typename S::Element, S::kRows, S::kColumns>;
  using Keys = Panels<typename S::Element, kKeys, S::kColumns>;

  // Q is double-buffered for this tile and the next. A finished tile stages its output in its Q buffer.
  Queries q[2];
  Keys k[S::kStages];
  Keys v[S::kStages];
  Work work[2];
  // These have a third slot for the tile after next, so that its Q can be loaded as soon as a buffer is free.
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

  /// The shuffle tells the compiler that the result is uniform across the warp.
  SIMT_DEVICE Work wait_for_work(unsigned turn) {
    work_ring.wait_for_contents(turn);
    return simt::shuffle(work[turn % 2], 0);
  }
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper
