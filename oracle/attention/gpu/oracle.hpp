// The fp64 oracle on a GPU. It shares the bound's formula with the other oracles, and nothing with kernels/.
#pragma once

#include <optional>
#include <vector>

#include "oracle/attention/evaluate.hpp"
#include "oracle/attention/gpu/machine.hpp"

namespace attnfuzz::oracle::gpu {

/// The GPU's verdict, before the multiprecision oracle rechecks any row.
struct Count {
  Tally tally;
  std::vector<RowNote> notes;  ///< In the order of RowIndex, and undefined for rows that are left out.
  std::optional<RowId> first_wrong;
};

/// Every tensor of a problem, and every output, must lie in the machine's memory. Slopes stay on the host.
struct Oracle {
  Machine& machine;
  /// The budget of scratch memory for each of the kQueues rounds that run at once. A single block of rows
  /// needs 1.6 KiB per key at head size 128, and may exceed the budget.
  std::int64_t round_bytes = std::int64_t{448} << 20U;

  /// Works as oracle::evaluate does.
  void evaluate(const Problem& problem, const Consumer& consume) const;

  /// Compares all wanted rows except `left_out` on the device, and downloads only counts and row notes.
  Count count(const Problem& problem, std::span<const RequestOutputs> outputs,
              std::span<const RowId> left_out = {}) const;
};

}  // namespace attnfuzz::oracle::gpu
