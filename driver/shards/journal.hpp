// Keeps the record of a run up to date, and gives back what an earlier run left in it.
#pragma once

#include <functional>
#include <memory>

#include "driver/options.hpp"
#include "driver/shards/shard_record.hpp"
#include "driver/subjects/find_subjects.hpp"
#include "harness/worker/files_read.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz::driver {

class Journal {
 public:
  /// Null unless the run is a shard or is to be resumable. Without --resume, it sets an earlier record aside,
  /// which must not stand for a run that then fails to start.
  static std::unique_ptr<Journal> open(const Options& options);

  /// The seed of the record that a run with these options would resume, if there is one.
  static std::optional<std::uint64_t> seed_to_resume(const Options& options);

  explicit Journal(Options options);

  /// `own` are the settings that only this command has. Throws an Error if the record is of another run.
  void begin(const Options& options, const std::string& command, const FoundSubjects& found,
             const std::vector<Setting>& own);

  /// A line on what was resumed, or nothing.
  const std::string& greeting() const { return greeting_; }

  /// For each subject in turn: its result from the record if that is whole, or else from `work`.
  SubjectResult next_subject(const std::function<SubjectResult()>& work);

  // Within that work.
  /// Replaces a result in which nothing is counted yet by the one so far, if there is one.
  void restore(SubjectResult& result) const;
  std::optional<SuitePosition> position() const { return record_.subjects.at(current_).position; }
  void checkpoint(const SubjectResult& result, const SuitePosition& position);

  /// Adds the time of earlier runs to the result.
  void end(Result& result);

 private:
  void resume();
  void note_files_read();
  void store();

  Options options_;
  std::filesystem::path path_;
  ShardRecord record_;
  FilesRead files_read_;
  std::string greeting_;
  std::size_t current_ = 0;
  double earlier_seconds_ = 0;
  Stopwatch watch_;
};

}  // namespace attnfuzz::driver
