// A fixed grid of usual shapes on normal values, such as kernels' own tests run.
#pragma once

#include "problem/contract.hpp"

namespace attnfuzz::baselines {

/// One point of the grid, cut down to the contract. The whole product would take days, so the points come in
/// a fixed random order.
attention::Case grid_case(const attention::Contract& contract, std::int64_t index);

}  // namespace attnfuzz::baselines
