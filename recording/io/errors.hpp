// Throwing the errors that tell a user why a recording cannot be read.
#pragma once

#include <fmt/core.h>

#include <string>

#include "support/error.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {

/// Throws an Error. The caller puts the file's path in front, so the message may start with a verb.
template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// `things` is a plural, such as "heads".
inline void check_limit(std::int64_t count, std::int64_t limit, const char* things) {
  if (count > limit) reject("has more than the limit of {} {}", with_commas(limit), things);
}

/// Returns what `work` returns. If it throws an Error, `where` is put in front of the message.
template <class Work>
auto in_context(const std::string& where, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    refuse(where, error.what());
  }
}

/// Shortens text from a file so that a message can quote it.
inline std::string excerpt(std::string_view text) {
  constexpr std::size_t kMostBytes = 80;
  return std::string(text.substr(0, kMostBytes)) + (text.size() > kMostBytes ? "..." : "");
}

}  // namespace attnfuzz::recording
