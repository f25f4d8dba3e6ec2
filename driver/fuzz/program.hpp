// Starts the libFuzzer program of a fuzz target, and finds out how it ended.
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

/// What an input decodes to. fuzz::Shown describes the members.
struct ShownInput {
  std::string kind;
  std::string subject;
  std::string text;
  std::optional<Case> c;
};

struct FailedInput {
  std::string bytes;
  Failure failure;
  std::string symptom;  ///< The kind of fault or sanitizer error, which shrinking preserves.
  std::string report;   ///< The sanitizer's whole output.
  std::int64_t execution = 0;
};

/// Throws an Error that says how to build the program if it is not there.
std::filesystem::path find_fuzz_program(const fuzz::TargetInfo& target);

/// A subject that was built for fuzzing needs the sanitizers' runtimes in the process that loads it. If there
/// is such a subject, this returns a fuzz program to use as the worker.
std::optional<std::string> sanitized_worker(const Options& options);

std::optional<std::filesystem::path> find_seeds(const fuzz::TargetInfo& target);

/// A fuzz target's program, with a temporary folder that the destructor removes.
class FuzzProgram {
 public:
  /// If `subject` is not null, the program runs it instead of the linked code. The subject runs in a worker,
  /// unless it was built for fuzzing.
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

  /// Runs the inputs in one fresh process until one fails. `name_lines` symbolises the stack trace, which
  /// takes far longer than the rest.
  std::optional<FailedInput> first_failure(std::span<const std::string> inputs, bool name_lines) const;

 private:
  const fuzz::TargetInfo& target_;
  bool through_worker_;
  Command command_;
  std::filesystem::path scratch_;
};

/// The detail in a sanitizer's report. Recording the stack of every allocation slows fuzzing by a fifth, so
/// only the rerun of a finding does it. A bare report is not symbolised either.
enum class CrashReport { bare, without_allocations, whole };

/// One process of a FuzzProgram.
class FuzzJob {
 public:
  FuzzJob(const FuzzProgram& program, const std::string& name, const Command& arguments, std::int64_t limit,
          CrashReport report = CrashReport::without_allocations);

  fuzz::SharedFuzzState& shared() const { return *shared_; }

  /// Waits briefly for the process to end. Throws Interrupted.
  bool has_ended();

  /// Call these two after the process has ended. failure() throws an Error if the ending gives no verdict.
  std::optional<FailedInput> failure() const;
  const std::string& output() const { return output_; }

  /// The shared state can still be read after this.
  void kill() { process_.reset(); }

 private:
  FailedInput crash() const;

  const FuzzProgram& program_;
  fuzz::MappedFuzzState shared_;
  std::unique_ptr<Process> process_;
  bool ended_ = false;
  std::string output_;
};

}  // namespace attnfuzz::driver
