// Which of Q, K and V the kernel had in FP8. Values alone never make one so: the file or a flag must say it.
#pragma once

#include <array>
#include <optional>

#include "recording/arrangement.hpp"

namespace attnfuzz::recording {

/// For Q, K and V; unset for one that is not FP8. Throws an Error for bytes of a type that is unknown, or
/// that the oracle lacks.
std::array<std::optional<Dtype>, 3> fp8_types(const Arrangement& call, const Settings& settings,
                                              Notes& notes);

}  // namespace attnfuzz::recording
