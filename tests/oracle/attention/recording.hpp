#pragma once

#include <string>

#include "tests/oracle/attention/call.hpp"

namespace attnfuzz::oracle::test {

/// Reads recordings/<name>.safetensors as the call that its metadata describes, outputs included.
Call read_recording(const std::string& name);

}  // namespace attnfuzz::oracle::test
