#pragma once

#include <array>
#include <cstdint>

#include "problem/case.hpp"

namespace attnfuzz {

/// The parts of a call that a just-in-time compiler is likely to build into a kernel, one number for each.
using Configuration = std::array<std::int64_t, 24>;
Configuration configuration_of(const Call& call);

}  // namespace attnfuzz
