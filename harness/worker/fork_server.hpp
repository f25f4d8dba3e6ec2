// Starts the workers of a Python subject by copying one process, which has imported the large libraries.
#pragma once

#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "harness/worker/process.hpp"
#include "harness/worker/protocol.hpp"

namespace attnfuzz {

/// Its process runs none of the subject's code, so each copy loads the subject as a fresh worker would. The
/// copies tell it which libraries to import. Any thread may use it.
class ForkServer {
 public:
  ForkServer(Command command, std::string library)
      : command_(std::move(command)), library_(std::move(library)) {}
  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;
  ~ForkServer() { stop(); }

  /// Returns the library's subjects. Throws an Error that says why it cannot.
  std::vector<Listing> list();

  /// Returns a process that is ready for requests. It is started from scratch if a library has made the
  /// server's process unsafe to copy, for example by starting CUDA or a thread.
  std::unique_ptr<Process> launch(const std::string& gpu);

  /// From now on, keeps this many copies waiting with a GPU context, which takes far longer than the fork.
  /// They serve launches that name no GPU. Returns false if the process cannot be copied.
  bool keep_ready(int count);

  /// Ends the processes to free their memory. The next launch starts the server again.
  void stop();

 private:
  std::unique_ptr<Process> fork(const std::string& gpu);
  void refill();

  const Command command_;
  const std::string library_;
  std::mutex mutex_;
  std::unique_ptr<Process> process_;
  bool can_fork_ = true;
  std::deque<std::unique_ptr<Process>> ready_;
  int wanted_ready_ = 0;
  bool is_refilling_ = false;
  std::future<void> refill_;
};

}  // namespace attnfuzz
