// The steps of attention's exporter, which that of the backward pass takes too.
#pragma once

#include "driver/export/exporter.hpp"

namespace attnfuzz::attention {

/// There is no kernel to probe, so each field that the contract omits gets a default value.
Contract completed(Contract contract);
std::string instructions_for(const Contract& contract);

/// Returns one directed call for each option, storage format and cache layout of the contract.
std::vector<Call> plain_calls(const Contract& contract);
/// Even cases have probe values in V, or lists. Odd cases are the `plain` calls first, and then random calls.
Call draw_exported(const Contract& contract, std::span<const Call> plain, std::uint64_t seed,
                   std::int64_t index);

/// Returns the call with separate, contiguous tensors. No request uses page 0, and every descale is explicit.
Call plainly_placed(Call call);
/// The harness fills the padded rows of a dense Q with 1000 or NaN. An exported Q has zeros there instead.
recording::Array with_zero_padding(const recording::Array& q, const Call& call);
recording::Archive archive_of(const Call& call, const Contract& contract);

}  // namespace attnfuzz::attention
