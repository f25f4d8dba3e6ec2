// The ways in which kernels take each step of coarser arithmetic, as roundings of a plain row.
#pragma once

#include "oracle/attention/causes/hypothesis.hpp"
#include "oracle/attention/causes/plain_row.hpp"

namespace attnfuzz::oracle {

using Variants = std::vector<Roundings>;

/// Returns the variants of all the steps together, or none if some step has no model.
Variants variants_of(const Hypothesis& steps, const RowUnderTest& row);

/// Sums as Hopper's FP8 matrix unit does. It takes 32 terms at a time, and cuts each of them and the running
/// total towards zero, at 13 bits below the largest.
double fp8_sum(std::span<const double> terms);

}  // namespace attnfuzz::oracle
