// Starts the workers of a subject that is slow to load, by copying one process that has loaded it.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "harness/worker/process.hpp"
#include "harness/worker/protocol.hpp"

namespace attnfuzz {

/// Its process loads the subject but never runs it, so every copy starts as a fresh worker would. Any thread
/// may use it.
class ForkServer {
 public:
  ForkServer(Command command, std::string library)
      : command_(std::move(command)), library_(std::move(library)) {}

  /// Starts the process, and returns the library's subjects. Throws an Error that says why it cannot.
  std::vector<Listing> list();

  /// Returns a process that is ready for requests. It is started from scratch if loading the subject made the
  /// server's process unsafe to copy, for example by starting CUDA or a thread.
  std::unique_ptr<Process> launch(const std::string& gpu);

  /// Ends the process to free its memory. The next launch starts it again.
  void stop();

 private:
  std::string start();

  const Command command_;
  const std::string library_;
  std::mutex mutex_;
  std::unique_ptr<Process> process_;
  bool can_fork_ = true;
};

}  // namespace attnfuzz
