#include "harness/worker/outside_signals.hpp"

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>

#include "harness/worker/channel.hpp"
#include "harness/worker/signal_names.hpp"

namespace attnfuzz {
namespace {

/// A handler cannot allocate, so each signal's message is framed beforehand.
struct WatchedSignal {
  struct sigaction before;
  std::string* frame;  ///< It is never freed, since a signal can arrive while the process exits.
};

std::array<WatchedSignal, NSIG> watched_signals;
int signal_socket = -1;
pid_t watched_process = 0;

bool is_from_outside(int number, const siginfo_t& info) {
  if (getpid() != watched_process) return false;
  // The kernel sends these when a limit on the job is reached.
  if (number == SIGXCPU || number == SIGXFSZ) return true;
  if (info.si_code != SI_USER && info.si_code != SI_QUEUE && info.si_code != SI_TKILL) return false;
  // A sender outside the worker's container has no process id here. The subject's children are in its group.
  return info.si_pid == 0 || getpgid(info.si_pid) != getpgrp();
}

void on_fatal_signal(int number, siginfo_t* info, void* context) {
  const auto& [before, frame] = watched_signals[number];
  if (is_from_outside(number, *info)) {
    send(signal_socket, frame->data(), frame->size(), MSG_NOSIGNAL);
    _exit(128 + number);
  }
  if (before.sa_handler == SIG_DFL) {
    std::signal(number, SIG_DFL);
    raise(number);
  } else if ((before.sa_flags & SA_SIGINFO) != 0) {
    before.sa_sigaction(number, info, context);
  } else {
    before.sa_handler(number);
  }
}

}  // namespace

void report_outside_signals(int socket) {
  signal_socket = socket;
  watched_process = getpid();
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGUSR1,
                           SIGSEGV, SIGUSR2, SIGPIPE, SIGALRM, SIGTERM, SIGXCPU, SIGXFSZ, SIGPWR, SIGSYS}) {
    WatchedSignal& watched = watched_signals.at(number);
    sigaction(number, nullptr, &watched.before);
    if (watched.before.sa_handler == SIG_IGN) continue;
    watched.frame = new std::string(
        framed(Tag::error,
               fmt::format("the worker was sent {} from outside, as by a user, a job scheduler or a limit "
                           "on the job. That says nothing about the subject, so run it again",
                           fatal_signal_name(number))));
    struct sigaction action = watched.before;
    action.sa_sigaction = on_fatal_signal;
    action.sa_flags |= SA_SIGINFO | SA_ONSTACK;
    sigaction(number, &action, nullptr);
  }
}

}  // namespace attnfuzz
