#pragma once

#include "problem/attention/call.hpp"
#include "problem/attention/option_features.hpp"

namespace attnfuzz {

/// The features that a valid call uses, whether or not they change its answer.
Features features_used(const Call& call);

}  // namespace attnfuzz
