// The shape, parameters and shared memory of a thread block.
//
// One persistent block runs on each multiprocessor, and processes tile after tile. In its first warpgroup,
// one warp chooses tiles and the other three load Q, K and V. Each further warpgroup computes 64 rows.
#pragma once

#include "../output.hpp"
#include "../source.hpp"

namespace attnfuzz::kernels::inline on_cuda::detail::hopper::persistent {

/// A block takes its next tile when so many steps of its latest are left to load. If it took it sooner, a
/// block with a long tile would keep work from the others.
constexpr int kLeadSteps = 6;
/// The tiles that a block knows of at once. With short tiles, Q is loaded two tiles ahead.
constexpr int kWorkSlots = 3;

/// Heads smaller than kColumns are padded with zeros.
template <class ElementType, int kColumnCount>
struct Shape {
  using Element = ElementType;
  static constexpr int kColumns = kColumnCount;
  /// The warpgroups that compute. At 64 columns one's softmax lasts as long as the products of two others.
  static constexpr int kWarpgroups = kColumns == 64 ? 3 : 2;
  static constexpr int kRows = 64 * kWarpgroups;
  static constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
  static constexpr int kKeys = kColumns == 256 ? 64 : 128;  ///< The keys in one step of the main loop.
  static constexpr int kStages = kColumns == 64 ? 4 : 2;
  static constexpr int kQStages = kColumns == 256 ? 1 : 2;
  static constexpr int kLoaderRegisters = kWarpgroups == 2 ? 56 : 32;
  static constexpr int kComputeRegisters = kWarpgroups == 2 ? 224 : 160;
};

struct Parameters : Job {
  Source k;
  Source v;
  /// Counts the tiles handed out after each block's first. If it is null, blocks follow a fixed schedule.
  unsigned long long* taken;
  int heads_together;  ///< How many (request, KV head) pairs have their tiles interleaved.
  bool reads_keys_once;
};

struct Work {
  Tile tile;  ///< A tile without rows marks the end of the work.
  Span keys;
  int split;

  /// Steps start at a multiple of kRun, so that runs do not straddle pages. A tile without keys has one step.
  SIMT_DEVICE int first_key() const { return keys.begin < keys.end ? keys.begin / kRun * kRun : keys.end; }
};

template <class S>
struct Shared {
  using Queries = Panels<64, S::kColumns>;
  using Keys = Panels<S::kKeys, S::kColumns>;

  Queries q[S::kWarpgroups][S::kQStages];
  Keys k[S::kStages];
  Keys v[S::kStages];
  Staged staged[4 * S::kWarpgroups];
  Work work[kWorkSlots];
  Row rows[kWorkSlots][S::kRows];  ///< A warpgroup may read its rows once its Q has arrived.
  int64_t q_offsets[S::kRows];     ///< Only the warp that loads Q uses these.

  Ring<kWorkSlots, kWarpSize> work_ring;
  Ring<S::kQStages, 1> q_rings[S::kWarpgroups];
  Ring<S::kStages, 1> k_ring;
  Ring<S::kStages, 1> v_ring;
  Barrier nearly_loaded;  ///< It has a phase for each tile of more than kLeadSteps steps.

  SIMT_DEVICE void set_up() {
    constexpr int kComputeWarps = 4 * S::kWarpgroups;
    work_ring.set_up(kComputeWarps + 3);
    for (auto& ring : q_rings) ring.set_up(4);
    k_ring.set_up(kComputeWarps);
    v_ring.set_up(kComputeWarps);
    nearly_loaded.expect_arrivals(1);
    publish_to_async_units();
  }

  /// The shuffle tells the compiler that the result is uniform across the warp.
  SIMT_DEVICE Work wait_for_work(unsigned turn) {
    work_ring.wait_for_contents(turn);
    return simt::shuffle(work[turn % kWorkSlots], 0);
  }
};

}  // namespace attnfuzz::kernels::inline on_cuda::detail::hopper::persistent
