// Stopping cleanly on Ctrl-C.
#pragma once

#include <string>

namespace attnfuzz {

/// Thrown by whatever waits for a worker, once an interrupt has come.
struct Interrupted {};

/// From now on SIGINT, SIGTERM and SIGHUP only make interrupted() true.
void catch_interrupts();

bool interrupted();

/// Once interrupted(): by what, in words.
std::string interrupt_reason();

/// Interrupts the process when the time is up, unless destroyed before.
class Watchdog {
 public:
  explicit Watchdog(double seconds);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();
};

}  // namespace attnfuzz
