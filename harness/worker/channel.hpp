// Messages over the socket between a parent and its worker.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace attnfuzz {

enum class Tag : char {
  // The parent sends these.
  list,     ///< The body is a library's path. The answer lists its subjects.
  probe,    ///< Asks for the GPU's name.
  open,     ///< The body is an Opening. The answer is the device's name.
  run,      ///< The body is the text of a case. The answer is an Outcome.
  observe,  ///< Like `run`, but with an ObserveRequest. The worker keeps the tensors of one call.
  explain,  ///< The answer is an Explanation of the calls kept since the last failing one.
  quit,
  // The worker sends these.
  position,  ///< The body is the argument of an OnSubjectEntry, in decimal.
  answer,
  error,  ///< The body is the message of an Error.
};

struct Message {
  Tag tag;
  std::string body;
};

/// The bytes that send_message() sends.
std::string framed(Tag tag, std::string_view body);

/// Returns false if the other end is gone.
bool send_message(int socket, Tag tag, std::string_view body);

/// Waits for a message. Returns nothing if the other end is gone.
std::optional<Message> receive_message(int socket);

}  // namespace attnfuzz
