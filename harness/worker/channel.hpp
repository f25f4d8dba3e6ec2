// Messages over the socket between a parent and its worker.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace attnfuzz {

enum class Tag : char {
  // The parent sends these.
  list,     ///< The body is a library's path. The answer lists its subjects.
  probe,    ///< The answer is a GpuInfo.
  open,     ///< The body is an Opening. The answer is the device's name.
  run,      ///< The body is a RunRequest. The answer is a CaseAnswer.
  observe,  ///< Like `run`, but with an ObserveRequest. The worker keeps the tensors of one call.
  explain,  ///< The answer is an Explanation of the calls kept since the last failing one.
  script,   ///< The body describes a finding. The answer is a script that repeats it.
  /// Asks for a copy of the process. The body is its CUDA_VISIBLE_DEVICES, and WorkerFiles follow the
  /// message.
  /// The answer is empty if the process cannot be copied. Otherwise the new socket holds the copy's id.
  fork,
  warm,  ///< Asks it to load the library in the body, and then to create its GPU context. There is no answer.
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

/// The descriptors of a worker's end of its socket, and of the file that takes what it prints.
struct WorkerFiles {
  int socket = -1;
  int output = -1;
};

bool send_files(int socket, const WorkerFiles& files);
std::optional<WorkerFiles> receive_files(int socket);

}  // namespace attnfuzz
