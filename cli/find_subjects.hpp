// From the words on a command line to subjects.
#pragma once

#include <string>
#include <vector>

#include "cli/options.hpp"
#include "harness/worker.hpp"

namespace attnfuzz::cli {

WorkerSettings worker_settings(const Options& options);

struct FoundSubjects {
  std::vector<Subject> subjects;
  /// Set if the choice of device was left open, and fell on the CPU for want of a GPU.
  std::string why_no_gpu;
};

/// The subjects named, or all bundled ones, each on the device chosen. Their contracts may need probing.
FoundSubjects find_subjects(const Options& options);

}  // namespace attnfuzz::cli
