#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/library.hpp"

namespace attnfuzz {

using Loader = std::function<std::vector<LoadedSubject>(const std::string&)>;

/// The whole life of a worker process: answers its parent over the socket on standard input. Returns the exit
/// code.
int serve(const Loader& load = load_subjects);

/// From any thread, while a step of the subject runs: tells the parent that it is not hanging.
void report_progress();

}  // namespace attnfuzz
