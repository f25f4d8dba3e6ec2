// The fp64 oracle on a GPU. It shares the bound's formula with the other oracles, and nothing with kernels/.
#pragma once

#include <optional>
#include <vector>

#include "oracle/attention/evaluate.hpp"
#include "oracle/attention/gpu/machine.hpp"

namespace attnfuzz::oracle::gpu {

/// The verdict before any row is rechecked.
struct Count {
  Tally tally;
  std::vector<RowNote> notes;  ///< In the order of RowIndex. Those of rows that are left out mean nothing.
  std::optional<RowId> first_wrong;
};

/// Every tensor of a problem, and every output, must lie in the machine's memory. Slopes stay on the host.
struct Oracle {
  Machine& machine;
  /// The scratch memory of a round, of which kQueues run at once. One block of rows takes 1.6 KiB per key
  /// with heads of 128, and may exceed it.
  std::int64_t round_bytes = std::int64_t{448} << 20U;

  /// Like oracle::evaluate.
  void evaluate(const Problem& problem, const Consumer& consume) const;

  /// Compares on the device, and brings back only the counts and a note on each row. Leaves out some of the
  /// wanted rows.
  Count count(const Problem& problem, std::span<const RequestOutputs> outputs,
              std::span<const RowId> left_out = {}) const;
};

}  // namespace attnfuzz::oracle::gpu
