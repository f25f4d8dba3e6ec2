// The shrinker's steps that change only where a call's tensors lie.
#pragma once

#include <functional>
#include <vector>

#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

using CallEdit = std::function<void(Call&)>;
using Edits = std::vector<CallEdit>;

// These append to `edits`, with the largest simplifications first.
void simpler_pages(const Call& call, const Contract& contract, Edits& edits);
void simpler_layouts(const Call& call, const Contract& contract, Edits& edits);

/// Wraps an edit so that it also multiplies page ids. Otherwise smaller pages would remove far offsets.
CallEdit keeping_pages_far(const CallEdit& edit);

}  // namespace attnfuzz::attention
