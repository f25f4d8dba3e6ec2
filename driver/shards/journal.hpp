// Keeps a run's ShardRecord up to date on disk, and resumes from it.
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
  /// Returns null unless --shard or --resume is set. Without --resume, it renames an earlier record, so that
  /// the record is not taken for this run's if this run fails to start.
  static std::unique_ptr<Journal> open(const Options& options);

  /// The seed of the record that a run with these options would resume, if there is one.
  static std::optional<std::uint64_t> seed_to_resume(const Options& options);

  explicit Journal(Options options);

  /// `own` lists the settings that only this command has. Throws an Error if the record is from another run.
  void begin(const Options& options, const std::string& command, const FoundSubjects& found,
             const std::vector<Setting>& own);

  /// A line that says what was resumed, or an empty string.
  const std::string& resume_notice() const { return resume_notice_; }

  /// Call this for each subject in order. It calls `work` unless the record has the subject's whole result.
  SubjectResult next_subject(const std::function<SubjectResult()>& work);

  /// `work` calls these three. restore() replaces an empty result with the recorded one, if there is one.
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
  std::string resume_notice_;
  std::size_t current_ = 0;
  double earlier_seconds_ = 0;
  Stopwatch watch_;
};

}  // namespace attnfuzz::driver
