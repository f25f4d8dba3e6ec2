#pragma once

#include "problem/case.hpp"
#include "problem/feature.hpp"

namespace attnfuzz {

/// The features that a valid call uses, whether or not they change its answer.
Features features_used(const Call& call);
Features features_used(const Case& c);

}  // namespace attnfuzz
