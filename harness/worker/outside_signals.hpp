// Tells a signal that another process sent to a worker from one that its subject raised or caused.
#pragma once

namespace attnfuzz {

/// After this call, a fatal signal from outside the worker's process group makes the worker send an error
/// over `socket` and exit. Any other signal has the effect that it had before. Call it once, after loading
/// the subject, whose libraries may install handlers of their own.
void report_outside_signals(int socket);

}  // namespace attnfuzz
