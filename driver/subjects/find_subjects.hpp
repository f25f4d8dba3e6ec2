// Finds the subjects that a command line names.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "driver/files.hpp"
#include "driver/options.hpp"
#include "harness/worker/worker.hpp"

namespace attnfuzz::driver {

/// A path below the folder in which this program is installed, or was built.
std::string installed_path(const std::string& relative);

/// Returns the text that --contract gives, which is in a file unless the word is itself JSON.
std::string contract_given_by(const std::string& word);

WorkerSettings worker_settings(const Options& options);

struct SubjectWord {
  std::string word;
  std::string contract_file;  ///< Empty to use the subject's own contract.
  Calling calling;
};

struct FoundSubjects {
  std::vector<Subject> subjects;
  std::vector<std::size_t> word_of_subject;  ///< The index of the word that named each subject.
  std::map<std::string, SubjectWord> words;  ///< By the subject's label.
  /// If --device auto fell back to the CPU, this says why.
  std::string why_no_gpu;
  GpuInfo gpu;  ///< It is set only if a subject asked for a GPU.
  /// Why a subject cannot run on this machine, by its label. Only Use::describe finds such subjects.
  std::map<std::string, std::string> cannot_run;
};

/// A library that needs a GPU can be described on a machine that has none.
enum class Use { run, describe };

/// Returns the named subjects, or all bundled ones, on the chosen device. Their contracts may need probing.
FoundSubjects find_subjects(const Options& options, Use use = Use::run);

/// Returns the options with the `contract_file` and the `calling` that apply to this subject.
Options options_for(Options options, const FoundSubjects& found, const Subject& subject);

FoundSubjects find_subjects(const Options& options, const std::vector<SubjectWord>& words);

}  // namespace attnfuzz::driver
