#include "harness/worker/process.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>
#include <utility>

#include "harness/worker/interrupt.hpp"
#include "harness/worker/machine_errors.hpp"
#include "harness/worker/signal_names.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

using namespace std::chrono_literals;

constexpr int kTickMilliseconds = 25;
constexpr int kTicksForOwnSignal = 40;
constexpr off_t kMostOutput = 16 << 20;

/// How long the main thread has waited for a processor, or 0 if Linux does not report that.
double seconds_starved(pid_t pid) {
  double running = 0;
  double waiting = 0;
  std::ifstream(fmt::format("/proc/{}/schedstat", pid)) >> running >> waiting;
  return waiting * 1e-9;
}

off_t size_of(int file) {
  struct stat status{};
  return fstat(file, &status) == 0 ? status.st_size : 0;
}

void empty(int file) {
  if (ftruncate(file, 0) != 0)
    throw Error(fmt::format("cannot clear a worker's output: {}", std::strerror(errno)));
}

int spawn(const Command& command, const std::string& gpu, int input, int output, pid_t& pid) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  std::vector<char*> words;
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  const std::string prefix = std::string(kGpuVariable) + "=";
  std::string choice = prefix + gpu;
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (gpu.empty() || !std::string_view(*variable).starts_with(prefix)) variables.push_back(*variable);
  }
  if (!gpu.empty()) variables.push_back(choice.data());
  // This has malloc ask for transparent huge pages. Page faults otherwise take a third of a large case's
  // time.
  std::string tunables = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1";
  if (std::getenv("GLIBC_TUNABLES") == nullptr) variables.push_back(tunables.data());
  variables.push_back(nullptr);
  const int error = posix_spawnp(&pid, words[0], &actions, &attributes, words.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

}  // namespace

Process::Process() : output_(memfd_create("attnfuzz-worker", MFD_CLOEXEC)) {
  std::array<int, 2> ends{-1, -1};
  if (output_ < 0 || fcntl(output_, F_SETFL, O_APPEND) != 0 ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    const int error = errno;
    close(output_);
    throw Error(fmt::format("cannot start a worker: {}", std::strerror(error)));
  }
  socket_ = ends[0];
  far_socket_ = ends[1];
}

Process::Process(const Command& command, const std::string& gpu) : Process() {
  pid_t pid = 0;
  if (const int error = spawn(command, gpu, far_socket_, output_, pid); error != 0)
    throw Error(fmt::format("cannot start {}: {}", command.front(), std::strerror(error)));
  pid_ = pid;
  close(std::exchange(far_socket_, -1));
}

Process::~Process() {
  if (pid_ != 0) reap();
  for (const int file : {socket_, far_socket_, output_}) close(file);
}

std::unique_ptr<Process> Process::fork(const std::string& gpu) {
  // The copy's own parent exits at once. As a subreaper this process inherits it, and learns how it ends.
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) return nullptr;
  std::unique_ptr<Process> copy(new Process);
  send(Tag::fork, gpu);
  send_files(socket_, {copy->far_socket_, copy->output_});
  close(std::exchange(copy->far_socket_, -1));
  const std::optional<Message> reply = receive(kStartSeconds).message;
  if (!reply || reply->tag != Tag::answer || reply->body.empty()) return nullptr;
  const std::optional<Message> id = receive_message(copy->socket_);
  if (!id) return nullptr;
  copy->pid_ = std::stoi(id->body);
  return copy;
}

/// Leaves the process unreaped, so that its id cannot be reused before its group is killed.
bool Process::has_died() {
  siginfo_t info{};
  return status_ || waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

void Process::reap() {
  if (status_) return;
  kill(-pid_, SIGKILL);
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  status_ = status;
  // A subreaper also inherits the subject's own children.
  while (waitpid(-pid_, nullptr, 0) > 0 || errno == EINTR) {
  }
}

/// A batch scheduler signals all processes of a job in any order, so this waits for the parent's own signal
/// before it reports a crash.
Process::Reply Process::after_death() const {
  if (!was_told_to_end()) return {};
  for (int tick = 0; tick < kTicksForOwnSignal && !interrupted(); ++tick)
    std::this_thread::sleep_for(std::chrono::milliseconds(kTickMilliseconds));
  if (interrupted()) throw Interrupted{};
  return {};
}

Process::Reply Process::receive(double seconds) {
  std::optional<double> starved_at_start;
  for (std::int64_t ticks = 0;; ++ticks) {
    if (interrupted() || (cancelled_ != nullptr && *cancelled_)) throw Interrupted{};
    pollfd readable{.fd = socket_, .events = POLLIN};
    if (poll(&readable, 1, kTickMilliseconds) > 0) {
      if (auto message = receive_message(socket_)) return {std::move(message)};
      quit(kQuitSeconds);
      return after_death();
    }
    // A child of the subject can keep the socket open.
    if (has_died() && poll(&readable, 1, 0) <= 0) {
      reap();
      return after_death();
    }
    if (size_of(output_) > kMostOutput) empty(output_);
    const double starved = seconds_starved(pid_);
    if (!starved_at_start) starved_at_start = starved;
    const double waited = static_cast<double>(ticks * kTickMilliseconds) * 1e-3;
    if (waited - (starved - *starved_at_start) > seconds) return {.silence = Silence::timed_out};
  }
}

std::string Process::answer(const std::string& doing) {
  const Reply reply = receive(kStartSeconds);
  if (reply.message && reply.message->tag == Tag::answer) return reply.message->body;
  if (reply.message) fail_with_advice(reply.message->body);
  if (reply.silence == Silence::timed_out)
    throw Error(fmt::format("{} took more than {} s", doing, kStartSeconds));
  fail_with_advice(
      fmt::format("{} ended the worker with {}{}", doing, ending(), reason_in_output(take_output())));
}

std::string Process::ask(Tag tag, std::string_view body, const std::string& doing) {
  send(tag, body);
  return answer(doing);
}

void Process::quit(double seconds) {
  send(Tag::quit, "");
  for (auto left = static_cast<std::int64_t>(seconds * 1000); left > 0 && !has_died() && !interrupted();
       --left)
    std::this_thread::sleep_for(1ms);
  reap();
}

std::string Process::ending() const {
  const int status = status_.value_or(0);
  if (!WIFSIGNALED(status)) return fmt::format("exit code {}", WEXITSTATUS(status));
  const char* name = fatal_signal_name(WTERMSIG(status));
  if (name == nullptr) return fmt::format("signal {}", WTERMSIG(status));
  return fmt::format("{} ({})", name, strsignal(WTERMSIG(status)));
}

bool Process::was_killed() const { return status_ && WIFSIGNALED(*status_) && WTERMSIG(*status_) == SIGKILL; }

bool Process::was_told_to_end() const {
  const int number = status_ && WIFSIGNALED(*status_) ? WTERMSIG(*status_) : 0;
  return number == SIGTERM || number == SIGINT || number == SIGHUP;
}

std::string Process::take_output() const {
  std::string text(std::min(size_of(output_), kMostOutput), 0);
  if (text.empty()) return text;
  text.resize(std::max<ssize_t>(pread(output_, text.data(), text.size(), 0), 0));
  empty(output_);
  return text;
}

std::string reason_in_output(std::string output) {
  constexpr std::size_t kLines = 4;
  constexpr std::size_t kBytes = 600;
  if (const std::size_t at = output.rfind("SUMMARY: "); at != std::string::npos) {
    return "\n" + output.substr(at, std::min(output.find('\n', at) - at, kBytes));
  }
  output.erase(output.find_last_not_of(" \r\n") + 1);
  if (output.empty()) return "";
  std::size_t start = output.size();
  for (std::size_t lines = 0; start > 0 && output.size() - start < kBytes; --start) {
    if (output[start - 1] == '\n' && ++lines == kLines) break;
  }
  return "\n" + output.substr(start);
}

}  // namespace attnfuzz
