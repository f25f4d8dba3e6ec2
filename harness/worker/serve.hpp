#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/library.hpp"

namespace attnfuzz {

/// What differs between a worker for libraries and one for an interpreter's subjects. Each may throw an
/// Error.
struct WorkerHooks {
  /// With `may_abandon`, it returns nothing if a later copy of the fork server would load the library faster.
  std::function<std::vector<LoadedSubject>(const std::string& library, bool may_abandon)> load =
      [](const std::string& library, bool /*may_abandon*/) { return load_subjects(library); };
  /// Prepares the subject that was loaded last to run.
  std::function<void(const std::string& contract)> open = [](const std::string&) {};
  std::function<std::string(const std::string& request)> write_script;
  /// `new_socket` is meant for the copy, so it does not count as a file that a library has opened.
  std::function<bool(int new_socket)> can_fork = [](int) { return false; };
  /// A process that has forked calls this many times a second while it waits for a request.
  std::function<void()> idle;
  /// Like fork(). The child gets `gpu` as its CUDA_VISIBLE_DEVICES, unless that is empty.
  std::function<int(const std::string& gpu)> fork;
};

/// Runs a worker process, which answers its parent over the socket on standard input. Returns the exit code.
int serve(const WorkerHooks& hooks = {});

/// Tells the parent that the subject is not hanging. Any thread may call it while the subject runs.
void report_progress();

}  // namespace attnfuzz
