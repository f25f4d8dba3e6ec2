// What the commands that judge subjects share: the banner, progress, saving findings, and the verdict.
#pragma once

#include <functional>
#include <string>

#include "driver/options.hpp"
#include "driver/output/terminal.hpp"
#include "driver/shards/journal.hpp"
#include "driver/subjects/find_subjects.hpp"
#include "driver/suite/gpus.hpp"
#include "driver/suite/run_suite.hpp"
#include "problem/result/result.hpp"

namespace attnfuzz::driver {

int usable_cores();

/// Prints the text and flushes it, unless --json is set.
void say(const Options& options, const std::string& text);

/// Quotes a path for a shell. A path that starts with a dash gets "./", so that it is not read as a flag.
std::string path_word(const std::string& path);

/// Chooses the GPUs for at most `jobs` workers. The result is empty if no subject runs on a GPU.
Gpus gpus_for(const Options& options, const FoundSubjects& found, std::optional<int> jobs);

/// Fills in everything except `cases`, `seconds` and `from`.
SuiteSettings suite_settings(const Options& options, const Subject& subject, const Gpus& gpus = {});

using SubjectRun = std::function<void(const Subject&, const SuiteObserver&, SubjectResult&)>;

/// Probes each subject's contract, calls `run` to fill in its result, and prints it. `planned` is the number
/// of cases per subject, or 0 if unknown. If there is a `journal`, its begin() must have been called.
Result run_subjects(const Options& options, const FoundSubjects& found, const std::string& command,
                    const std::string& banner, std::int64_t planned, const SubjectRun& run,
                    Journal* journal = nullptr);

/// Writes the HTML page if --out is set or a case was saved. Then it prints the verdict, or the whole result
/// as JSON, and returns the exit code.
int conclude(const Options& options, const Result& result);

}  // namespace attnfuzz::driver
