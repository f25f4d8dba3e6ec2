// A fixed grid of common shapes with normally distributed values, like the tests that kernels ship with.
#pragma once

#include "problem/contract.hpp"

namespace attnfuzz::baselines {

/// Returns one point of the grid, adjusted to the contract. The whole grid would take days to run, so the
/// points come in a fixed random order.
attention::Case grid_case(const attention::Contract& contract, std::int64_t index);
/// The points that follow FlashAttention's varlen tests, with a normally distributed dO.
backward::Case grid_case(const backward::Contract& contract, std::int64_t index);

}  // namespace attnfuzz::baselines
