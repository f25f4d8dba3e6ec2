// What the commands that judge subjects share: the banner, progress, saving findings, and the verdict.
#pragma once

#include <functional>
#include <string>

#include "driver/options.hpp"
#include "driver/shards/journal.hpp"
#include "driver/subjects/find_subjects.hpp"
#include "driver/suite/gpus.hpp"
#include "driver/suite/run_suite.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

/// The cores that this process may use.
int usable_cores();

/// Whether standard output takes colours.
bool in_colour();

/// Prints at once, unless the result is to be JSON.
void say(const Options& options, const std::string& text);

/// For a shell. A word that starts with a dash would be read as a flag.
std::string path_word(const std::string& path);

/// The GPUs that workers can be spread over, for at most `jobs` of them. None if no subject is on a GPU.
Gpus gpus_for(const Options& options, const FoundSubjects& found, std::optional<int> jobs);

/// All but the number of cases, the time and the place to go on from.
SuiteSettings suite_settings(const Options& options, const Subject& subject, const Gpus& gpus = {});

using SubjectRun = std::function<void(const Subject&, const SuiteObserver&, SubjectResult&)>;

/// Probes each subject's contract, has `run` fill in its result, and prints as it goes. `planned` is the
/// number of cases per subject, or 0 if that is not known. A `journal` that has begun is kept up to date.
Result run_subjects(const Options& options, const FoundSubjects& found, const std::string& command,
                    const std::string& banner, std::int64_t planned, const SubjectRun& run,
                    Journal* journal = nullptr);

/// Writes the page if --out was given or a case saved. Prints the verdict, or the whole result as JSON, and
/// returns the exit code.
int conclude(const Options& options, const Result& result);

}  // namespace attnfuzz::driver
