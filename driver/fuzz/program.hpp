// Starting a fuzz target's libFuzzer program, and reading how it ended.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "driver/options.hpp"
#include "fuzz/catalogue.hpp"
#include "fuzz/shared_state.hpp"
#include "harness/worker/worker.hpp"

namespace attnfuzz::driver {

/// What an input stands for: see fuzz::Shown.
struct ShownInput {
  std::string kind;
  std::string subject;
  std::string text;
  std::optional<Case> c;
};

struct FailedInput {
  std::string bytes;
  Failure failure;
  std::string symptom;  ///< What shrinking keeps: the kind of fault, and of a sanitizer's complaint.
  std::string report;   ///< All that a sanitizer said.
  std::int64_t execution = 0;
};

/// Throws an Error that says how to build the program if it is not there.
std::filesystem::path find_fuzz_program(const fuzz::TargetInfo& target);

/// A subject built for fuzzing takes its runtimes from the process, so a fuzz program must be its worker.
std::optional<std::string> sanitized_worker(const Options& options);

/// The target's seed corpus, if there is one.
std::optional<std::filesystem::path> find_seeds(const fuzz::TargetInfo& target);

/// A program, with a scratch folder that lasts as long as this.
class FuzzProgram {
 public:
  /// With a subject, the program runs that instead of the code linked into it: through a worker, unless
  /// the subject was built for fuzzing.
  FuzzProgram(const Options& options, const fuzz::TargetInfo& target, const Subject* subject);
  FuzzProgram(const FuzzProgram&) = delete;
  FuzzProgram& operator=(const FuzzProgram&) = delete;
  ~FuzzProgram();

  const fuzz::TargetInfo& target() const { return target_; }
  const std::filesystem::path& scratch() const { return scratch_; }
  const Command& command() const { return command_; }
  bool through_worker() const { return through_worker_; }

  /// Writes a file in the scratch folder, and returns its path.
  std::string write(const std::string& name, std::string_view bytes) const;

  ShownInput show(std::string_view bytes) const;

  /// Runs the inputs in one fresh process until one fails. Naming the lines in a report takes far longer than
  /// all else.
  std::optional<FailedInput> first_failure(std::span<const std::string> inputs, bool name_lines) const;

 private:
  const fuzz::TargetInfo& target_;
  bool through_worker_;
  Command command_;
  std::filesystem::path scratch_;
};

/// How much a sanitizer tells. Keeping the stack of every allocation slows a search by a fifth, so that is
/// left to the rerun of a finding. A bare report names no lines either.
enum class CrashReport { bare, without_allocations, whole };

/// One process of a program.
class FuzzJob {
 public:
  FuzzJob(const FuzzProgram& program, const std::string& name, const Command& arguments, std::int64_t limit,
          CrashReport report = CrashReport::without_allocations);

  fuzz::SharedFuzzState& board() const { return *board_; }

  /// Waits for a moment. Throws Interrupted.
  bool has_ended();

  /// Once it has ended. Throws an Error if what ended it gives no verdict.
  std::optional<FailedInput> failure() const;

  /// Once it has ended: all that it printed.
  const std::string& output() const { return output_; }

  /// Leaves the board to be read.
  void kill() { process_.reset(); }

 private:
  FailedInput crash() const;

  const FuzzProgram& program_;
  fuzz::MappedFuzzState board_;
  std::unique_ptr<Process> process_;
  bool ended_ = false;
  std::string output_;
};

}  // namespace attnfuzz::driver
