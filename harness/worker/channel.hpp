// Messages over the socket between a parent and its worker.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace attnfuzz {

enum class Tag : char {
  // From the parent.
  list,     ///< The path of a library. Answered by its subjects.
  probe,    ///< Asks for the GPU's name.
  open,     ///< An OpenRequest. Answered by the device's name.
  run,      ///< The text of a case. Answered by an Outcome.
  observe,  ///< A ObserveRequest. The same, and the worker keeps the tensors of one call.
  explain,  ///< Answered by an Explanation of the calls kept since the last failing one.
  quit,
  // From the worker.
  position,  ///< What a OnSubjectEntry is told, in decimal.
  answer,
  error,  ///< The message of an Error.
};

struct Message {
  Tag tag;
  std::string body;
};

/// The bytes that send_message() sends.
std::string framed(Tag tag, std::string_view body);

/// False if the other end is gone.
bool send_message(int socket, Tag tag, std::string_view body);

/// Blocks. Nothing if the other end is gone.
std::optional<Message> receive_message(int socket);

}  // namespace attnfuzz
