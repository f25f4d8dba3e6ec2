// Judges the keys and values that an appending call has written to its cache.
#pragma once

#include "harness/attention/logical.hpp"
#include "harness/memory/guarded_tensors.hpp"

namespace attnfuzz::attention {

/// After a download: throws a SubjectFault unless each new row is in its slot. A rotated or quantised row may
/// differ from the one in `inputs` by rounding, so it then replaces that one. Like PlacedTensor::take(), this
/// restores the old bytes of the slots.
void take_appended(const Call& call, const Extents& extents, const GuardedTensors& tensors,
                   LogicalInputs& inputs);

}  // namespace attnfuzz::attention
