#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/library.hpp"

namespace attnfuzz {

using Loader = std::function<std::vector<LoadedSubject>(const std::string&)>;

/// Runs a worker process, which answers its parent over the socket on standard input. Returns the exit code.
int serve(const Loader& load = load_subjects);

/// Tells the parent that the subject is not hanging. Any thread may call it while the subject runs.
void report_progress();

}  // namespace attnfuzz
