#pragma once

#include <span>

#include "problem/dtype.hpp"

namespace attnfuzz::oracle {

constexpr double smallest_normal(Dtype dtype) { return dtype == Dtype::fp16 ? 0x1p-14 : 0x1p-126; }

/// What the bound needs to know of one vector of Q, K or V.
struct Magnitudes {
  float largest = 0;  ///< Infinite if an element is infinite or NaN.
  int nonzero = 0;
  int subnormal = 0;  ///< In the tensor's own type.
};

Magnitudes magnitudes_of(std::span<const float> vector, Dtype dtype);

}  // namespace attnfuzz::oracle
