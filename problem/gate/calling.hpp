#pragma once

#include <string>
#include <vector>

namespace attnfuzz {

/// How to call a Python function whose parameter names do not settle that.
struct Calling {
  std::string layout;
  std::vector<std::string> bound;  ///< Each is PARAMETER=ROLE.
  std::vector<std::string> set;    ///< Each is PARAMETER=VALUE.
  bool backward = false;           ///< Its gradients are checked too.

  bool operator==(const Calling&) const = default;
};

}  // namespace attnfuzz
