// A worker process, seen from its parent.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/worker/channel.hpp"

namespace attnfuzz {

using Command = std::vector<std::string>;

inline constexpr const char* kGpuVariable = "CUDA_VISIBLE_DEVICES";
/// The longest that a process may take to load a subject, and to end when it is asked to.
inline constexpr double kStartSeconds = 300;
inline constexpr double kQuitSeconds = 5;

/// It has its own process group, so Ctrl-C reaches only the parent and is not mistaken for a crash.
class Process {
 public:
  /// A `gpu` that is not empty becomes its CUDA_VISIBLE_DEVICES.
  explicit Process(const Command& command, const std::string& gpu = "");
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  /// Kills the whole group.
  ~Process();

  /// Has the process copy itself, and adopts the copy. Returns null if it cannot, or if it has died.
  std::unique_ptr<Process> fork(const std::string& gpu);

  /// Once `cancelled` is set, waiting for the process ends as after an interrupt.
  void cancel_with(const std::atomic<bool>& cancelled) { cancelled_ = &cancelled; }

  /// If the process has died, the next receive() reports that.
  void send(Tag tag, std::string_view body) const { send_message(socket_, tag, body); }

  enum class Silence { died, timed_out };
  struct Reply {
    std::optional<Message> message;
    Silence silence = Silence::died;  ///< Why there is no message.
  };

  /// Time in which the process waits for a processor, or the parent is stopped, does not count towards
  /// `seconds`, so a busy machine causes no false hang. Throws Interrupted.
  Reply receive(double seconds);

  /// Waits for the answer to a request that runs no step of the subject. So a death is not a crash, but an
  /// Error that starts with `doing`.
  std::string answer(const std::string& doing);
  std::string ask(Tag tag, std::string_view body, const std::string& doing);

  /// Asks the process to end, and gives it `seconds` to do so.
  void quit(double seconds);

  /// These three are for a process that has died. This one says how, such as "SIGSEGV (Segmentation fault)".
  std::string ending() const;
  /// Whether it died of SIGKILL, which is what the out-of-memory killer sends.
  bool was_killed() const;
  /// Whether it died of a signal that asks a process to end, such as SIGTERM.
  bool was_told_to_end() const;

  /// What it printed since the last call.
  std::string take_output() const;
  bool has_died();

 private:
  /// Makes the files, but no process yet.
  Process();

  void reap();
  Reply after_death() const;

  const std::atomic<bool>* cancelled_ = nullptr;
  pid_t pid_ = 0;
  int socket_ = -1;
  int far_socket_ = -1;  ///< The other end, until a process has taken it.
  int output_ = -1;
  std::optional<int> status_;
};

/// The part of a process's output that most likely says why it died: a sanitizer's summary, or else the end.
std::string reason_in_output(std::string output);

}  // namespace attnfuzz
