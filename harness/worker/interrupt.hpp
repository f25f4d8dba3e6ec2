#pragma once

#include <string>

namespace attnfuzz {

/// Code that waits for a worker throws this after an interrupt, such as Ctrl-C.
struct Interrupted {};

/// After this call, SIGINT, SIGTERM and SIGHUP only make interrupted() true.
void catch_interrupts();

bool interrupted();

/// Says what caused the interrupt.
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
