#include "harness/worker/interrupt.hpp"

#include <sys/time.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdint>

namespace attnfuzz {
namespace {

std::atomic<int> interrupting_signal;

void catch_signal(int number) {
  struct sigaction action{};
  action.sa_handler = [](int caught) { interrupting_signal = caught; };
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}

void set_alarm(double seconds) {
  const auto microseconds = static_cast<std::int64_t>(std::ceil(seconds * 1e6));
  const itimerval timer{.it_value = {microseconds / 1'000'000, microseconds % 1'000'000}};
  setitimer(ITIMER_REAL, &timer, nullptr);
}

}  // namespace

void catch_interrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction before{};
    sigaction(number, nullptr, &before);
    // An ignored SIGHUP stays ignored, for nohup. SIGINT does not, as shells ignore it in any background job.
    if (number != SIGHUP || before.sa_handler != SIG_IGN) catch_signal(number);
  }
}

bool interrupted() { return interrupting_signal != 0; }

std::string interrupt_reason() {
  return interrupting_signal == SIGALRM ? "the watchdog's time ran out" : "interrupted";
}

Watchdog::Watchdog(double seconds) {
  catch_signal(SIGALRM);
  set_alarm(seconds);
}

Watchdog::~Watchdog() { set_alarm(0); }

}  // namespace attnfuzz
