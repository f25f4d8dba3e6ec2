// The bounds on the rows that a kernel writes to its cache. docs/internals/bound.md derives them.
#pragma once

#include <string>

#include "problem/tensor/scaled_format.hpp"

namespace attnfuzz::oracle {

/// The largest error of a rotated element that is stored in `dtype`. `other` is the rest of its pair.
double rotation_bound(Dtype dtype, double value, double other);

/// Says what is wrong with a quantised row in the plain order, or returns an empty text. Writers differ in
/// how they choose a scale and break ties, so this accepts any scale that is not too coarse for its block,
/// and any code that is nearest under that scale.
std::string judge_quantised_row(const ScaledRows& rows, const std::byte* plain, std::span<const float> given,
                                float descale);

}  // namespace attnfuzz::oracle
