#pragma once

namespace attnfuzz {

/// The whole life of a worker process: answers its parent over the socket on standard input. Returns the exit
/// code.
int serve();

}  // namespace attnfuzz
