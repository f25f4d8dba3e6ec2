#pragma once

#include "problem/contract.hpp"
#include "recording/io/array.hpp"

namespace attnfuzz::driver {

/// The call as a recording that lacks only its output. It must have rows and keys, and leave page 0 spare.
recording::Archive exported_inputs(const Call& call, const Contract& contract);

}  // namespace attnfuzz::driver
