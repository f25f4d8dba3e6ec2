// Stopping cleanly on Ctrl-C.
#pragma once

namespace attnfuzz {

/// Thrown by whatever waits for a worker, once an interrupt has come.
struct Interrupted {};

/// From now on SIGINT, SIGTERM and SIGHUP only make interrupted() true.
void catch_interrupts();

bool interrupted();

}  // namespace attnfuzz
