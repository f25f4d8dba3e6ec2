#include "driver/fuzz/program.hpp"

#include <fmt/core.h>

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "driver/subjects/find_subjects.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> folder_in(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr || *value == 0 ? std::nullopt : std::optional(fs::absolute(value));
}

fs::path make_scratch() {
  std::string name = fs::absolute(fs::temp_directory_path()) / "attnfuzz-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw Error(fmt::format("cannot make a folder like {}: {}", name, std::strerror(errno)));
  return name;
}

/// Returns a command prefix that sets the sanitizers' options. It uses `sh`, because `env` would mistake a
/// program whose path has an equals sign for a variable.
Command start_for(CrashReport report) {
  if (report == CrashReport::whole) return {};
  const char* symbols = report == CrashReport::bare ? ":symbolize=0" : "";
  return {
      "sh", "-c",
      fmt::format(
          R"(ASAN_OPTIONS=$ASAN_OPTIONS:malloc_context_size=0{0} UBSAN_OPTIONS=$UBSAN_OPTIONS{0} exec "$@")",
          symbols),
      "sh"};
}

/// Whether the library is instrumented for libFuzzer. Its imported symbols are near the start of the file.
bool gives_coverage(const std::string& library) {
  if (std::error_code ignored; !fs::is_regular_file(library, ignored)) return false;
  return read_start(library, std::size_t{1} << 20U).find("__sanitizer_cov_8bit_counters_init") !=
         std::string::npos;
}

/// Returns the text from the last occurrence of `start` to the end of that line, or an empty string.
std::string line_from(const std::string& text, std::string_view start) {
  const std::size_t at = text.rfind(start);
  return at == std::string::npos ? "" : text.substr(at, text.find('\n', at) - at);
}

std::string last_of(const std::string& output) {
  constexpr std::size_t kBytes = 600;
  return output.substr(output.size() - std::min(output.size(), kBytes));
}

}  // namespace

fs::path find_fuzz_program(const fuzz::TargetInfo& target) {
  fs::path path = folder_in("ATTNFUZZ_FUZZERS").value_or(fs::read_symlink("/proc/self/exe").parent_path()) /
                  target.program;
  if (is_there(path)) return path;
  throw Error(fmt::format(
      "{} is not there. Each fuzz target is a separate program, built by clang. In a checkout, `./run fuzz "
      "{}` "
      "builds and runs this one. Or build `attnfuzz_fuzzers` with the CMake preset `sanitize`, and set "
      "ATTNFUZZ_FUZZERS to its bin folder",
      path.string(), target.name));
}

std::optional<std::string> sanitized_worker(const Options& options) {
  for (const std::string& word : options.subjects) {
    if (gives_coverage(word) || gives_coverage(word.substr(0, word.rfind(':'))))
      return find_fuzz_program(fuzz::kTargets.front()).string();
  }
  return std::nullopt;
}

std::optional<fs::path> find_seeds(const fuzz::TargetInfo& target) {
  const auto named = folder_in("ATTNFUZZ_CORPUS");
  fs::path path = named.value_or(installed_path("share/attnfuzz/corpus/fuzz")) / target.name;
  if (std::error_code ignored; fs::is_directory(path, ignored)) return path;
  if (named) throw Error(fmt::format("ATTNFUZZ_CORPUS is set, but {} is not a folder", path.string()));
  return std::nullopt;
}

FuzzProgram::FuzzProgram(const Options& options, const fuzz::TargetInfo& target, const Subject* subject)
    : target_(target),
      through_worker_(subject != nullptr && !gives_coverage(subject->library)),
      command_{find_fuzz_program(target).string(), "-verbosity=0", "-print_funcs=0", "-detect_leaks=0"},
      scratch_(make_scratch()) {
  command_.push_back(fmt::format("-artifact_prefix={}/", scratch_.string()));
  // A worker has its own timeout, which allows for large cases and a busy machine.
  command_.push_back(fmt::format("-timeout={:.0f}", through_worker_ ? 0 : std::ceil(options.hang_seconds)));
  if (subject == nullptr) return;
  if (!through_worker_) command_.emplace_back("--in-process");
  const WorkerSettings worker = worker_settings(options);
  const Opening opening{subject->library, subject->index, contract_text(subject->contract), worker.method};
  command_.insert(command_.end(),
                  {"--opening=" + write("opening", encode(opening)), "--worker=" + worker.command.front(),
                   fmt::format("--device={}", name_of(subject->device)),
                   fmt::format("--hang-seconds={}", worker.hang_seconds)});
  for (const std::string& word : subject->worker) command_.push_back("--own-worker=" + word);
}

FuzzProgram::~FuzzProgram() {
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);
}

std::string FuzzProgram::write(const std::string& name, std::string_view bytes) const {
  const fs::path path = scratch_ / name;
  if (!(std::ofstream(path, std::ios::binary) << bytes << std::flush))
    throw Error("cannot write " + path.string());
  return path.string();
}

ShownInput FuzzProgram::show(std::string_view bytes) const {
  FuzzJob job(*this, "show", {"--show=" + write("shown", bytes)}, 0);
  while (!job.has_ended()) {
  }
  if (job.shared().phase != fuzz::FuzzPhase::stopped)
    throw Error("the fuzz target cannot describe its input:\n" + last_of(job.output()));
  std::istringstream parts(job.output());
  ShownInput shown;
  std::string before;
  std::string text;
  for (std::string* part : {&before, &shown.kind, &shown.subject, &shown.text, &text})
    std::getline(parts, *part, '\0');
  // The kind of a text input is known only after the readers have run, and --show does not run them.
  if (target_.is_text) shown.kind = "readers";
  if (!text.empty()) shown.c = parse_case(text);
  return shown;
}

std::optional<FailedInput> FuzzProgram::first_failure(std::span<const std::string> inputs,
                                                      bool name_lines) const {
  Command arguments;
  for (const std::string& input : inputs) arguments.push_back(write(std::to_string(arguments.size()), input));
  FuzzJob job(*this, "rerun", arguments, INT64_MAX, name_lines ? CrashReport::whole : CrashReport::bare);
  while (!job.has_ended()) {
  }
  return job.failure();
}

FuzzJob::FuzzJob(const FuzzProgram& program, const std::string& name, const Command& arguments,
                 std::int64_t limit, CrashReport report)
    : program_(program) {
  const std::string path = program.write(name + ".shared", "");
  shared_ = fuzz::map_shared_state(path);
  shared_->limit = limit;
  Command command = start_for(report);
  command.insert(command.end(), program.command().begin(), program.command().end());
  command.push_back("--shared-state=" + path);
  command.insert(command.end(), arguments.begin(), arguments.end());
  process_ = std::make_unique<Process>(command);
}

bool FuzzJob::has_ended() {
  if (ended_) return true;
  ended_ = process_->receive(-1).silence == Process::Silence::died;
  if (ended_) output_ = process_->take_output();
  return ended_;
}

std::optional<FailedInput> FuzzJob::failure() const {
  using enum fuzz::FuzzPhase;
  const fuzz::SharedFuzzState& shared = *shared_;
  if (shared.phase == gave_up) throw Error(shared.detail.get());
  if (shared.phase == failed) {
    return FailedInput{shared.input.get(),
                       {shared.fault, shared.call, shared.detail.get()},
                       std::string(name_of(shared.fault)),
                       "",
                       shared.executions - 1};
  }
  if (shared.phase != running && shared.executions > 0 && process_->ending() == "exit code 0") return {};
  if (shared.phase == stopped) return {};
  return crash();
}

FailedInput FuzzJob::crash() const {
  constexpr std::string_view kSummary = "SUMMARY: ";
  std::string summary = line_from(output_, kSummary);
  if (process_->was_killed() || summary.find("out-of-memory") != std::string::npos)
    throw Error("the fuzz target ran out of memory, or was killed");
  // If the subject runs in a worker, a crash of this process cannot be the subject's fault.
  if (summary.empty() || shared_->phase != fuzz::FuzzPhase::running || program_.through_worker()) {
    throw Error(fmt::format("the fuzz target ended outside the code under test, with {}\n{}",
                            process_->ending(), summary.empty() ? last_of(output_) : summary));
  }
  summary.erase(0, kSummary.size());
  const std::string symptom = summary.substr(0, summary.find(' ', summary.find(' ') + 1));
  Failure failure{symptom == "libFuzzer: timeout" ? Fault::hang : Fault::crash, 0, summary};
  for (const char* start : {"simt: ", "runtime error: ", "what(): "}) {
    if (const std::string line = line_from(output_, start); !line.empty()) failure.detail += "\n" + line;
  }
  return {shared_->input.get(), failure, symptom, output_, shared_->executions - 1};
}

}  // namespace attnfuzz::driver
