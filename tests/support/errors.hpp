#pragma once

#include <string>

#include "support/error.hpp"

namespace attnfuzz {

/// Returns the message of the Error that `action(arguments...)` throws, or "no error".
std::string error_of(auto action, const auto&... arguments) {
  try {
    action(arguments...);
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace attnfuzz
