// Which of Q, K and V the kernel had in FP8. Values alone never make one so: the file or a flag must say it.
#pragma once

#include <array>
#include <optional>

#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

/// For Q, K and V; unset for one that is not FP8. Throws an Error for bytes of a type that is unknown, or
/// that the oracle lacks.
std::array<std::optional<Dtype>, 3> fp8_types(const Arrangement& call, const Settings& settings,
                                              Notes& notes);

/// Whether the array holds bytes of which nothing says more than that they are FP8. They are read as e4m3.
bool is_unnamed_fp8(const Array& array, const Settings& settings);
bool has_unnamed_fp8(const Arrangement& call, const Settings& settings);

}  // namespace attnfuzz::recording
