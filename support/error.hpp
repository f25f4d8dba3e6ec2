#pragma once

#include <stdexcept>

namespace attnfuzz {

/// Something that leaves a run without a verdict: bad usage or input, a missing device, no memory. The
/// message is for the user, and the program exits with 2.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace attnfuzz
