// Reads a dumped call of the delta rule into the form that the oracle takes. docs/reference/delta-rule.md
// gives the rules.
#pragma once

#include "oracle/delta/problem.hpp"
#include "recording/delta/names.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::recording {

struct RecordedDelta {
  /// There are two, with the likelier first, if nothing tells the order of a square state's axes.
  std::vector<oracle::linear::Problem> readings;
  std::vector<int> lengths;
  bool states_algorithm = false;
  /// The first slot of a pool that changed although no sequence stores a state there.
  std::optional<std::int64_t> changed_slot;
  bool are_states_equal = false;  ///< The initial and the final states have the same values.
  Notes notes;
  std::vector<Bytes> kept;  ///< The memory that the readings point into.
};

/// An Error from this names the field, and the flag that would resolve it.
RecordedDelta read_delta(const DeltaItems& items, const Array& out);

}  // namespace attnfuzz::recording
