#include "harness/interrupt.hpp"

#include <atomic>
#include <csignal>

namespace attnfuzz {
namespace {

std::atomic<bool> interrupt_came;

}  // namespace

void catch_interrupts() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupt_came = true; };
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction before{};
    sigaction(number, nullptr, &before);
    // nohup ignores SIGHUP on purpose. Shells ignore SIGINT for any background job, which is no such wish.
    if (number != SIGHUP || before.sa_handler != SIG_IGN) sigaction(number, &action, nullptr);
  }
}

bool interrupted() { return interrupt_came; }

}  // namespace attnfuzz
