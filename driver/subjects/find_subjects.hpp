// From the words on a command line to subjects.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <filesystem>
#include "driver/options.hpp"
#include "harness/worker/worker.hpp"

namespace attnfuzz::driver {

/// False also for a path that cannot be looked at.
bool is_there(const std::filesystem::path& path);

/// A path below the folder in which this program is installed, or was built.
std::string installed_path(const std::string& relative);

WorkerSettings worker_settings(const Options& options);

struct FoundSubjects {
  std::vector<Subject> subjects;
  std::vector<std::size_t> word_of_subject;           ///< A library can give several subjects.
  std::map<std::string, std::string> contract_files;  ///< By label, for those not held to their own.
  /// Set if the choice of device was left open, and fell on the CPU for want of a GPU.
  std::string why_no_gpu;
};

/// The subjects named, or all bundled ones, each on the device chosen. Their contracts may need probing.
FoundSubjects find_subjects(const Options& options);

/// With the contract file that this one of the subjects is held to.
Options options_for(Options options, const FoundSubjects& found, const Subject& subject);

struct SubjectWord {
  std::string word;
  std::string contract_file;  ///< Empty for the subject's own.
};

FoundSubjects find_subjects(const Options& options, const std::vector<SubjectWord>& words);

}  // namespace attnfuzz::driver
