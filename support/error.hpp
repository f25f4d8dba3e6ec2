#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace attnfuzz {

/// A problem that leaves a run without a verdict: bad usage or input, a missing device, no memory. The
/// message is for the user, and the program exits with 2.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws an Error that says what is wrong with a field of a file.
[[noreturn]] inline void refuse(const std::string& field, const std::string& why) {
  throw Error(field + ": " + why);
}

inline void check_range(const std::string& path, const char* field, std::int64_t value, std::int64_t low,
                        std::int64_t high) {
  using std::to_string;
  if (value < low || value > high)
    refuse(path + field,
           "is " + to_string(value) + ", but must be from " + to_string(low) + " to " + to_string(high));
}

inline void check_count(const std::string& field, std::size_t count, std::size_t most, const char* noun) {
  if (count > most) refuse(field, "has more than the limit of " + std::to_string(most) + " " + noun);
}

/// Whether `check` returns without throwing an Error.
template <class Check>
bool succeeds(Check check) {
  try {
    check();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace attnfuzz
