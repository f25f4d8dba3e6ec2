// The shrinker's steps that change only where a call's tensors lie.
#pragma once

#include <functional>
#include <vector>

#include "problem/attention/call.hpp"
#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

using CallEdit = std::function<void(Call&)>;
using Edits = std::vector<CallEdit>;

// These add to `edits`, boldest first.
void simpler_pages(const Call& call, const Contract& contract, Edits& edits);
void simpler_layouts(const Call& call, const Contract& contract, Edits& edits);

/// An edit that makes pages smaller would bring far ones near, so this one also spreads their ids.
CallEdit keeping_pages_far(const CallEdit& edit);

}  // namespace attnfuzz::attention
