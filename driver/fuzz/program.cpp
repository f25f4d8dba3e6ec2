#include "driver/fuzz/program.hpp"

#include <fmt/core.h>

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "driver/subjects/find_subjects.hpp"
#include "problem/case.hpp"
#include "support/error.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

fs::path own_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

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

/// The start of a command. `env` would take a program's path with an equals sign in it for a setting.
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

/// Whether the file asks for libFuzzer's counters. The names that a library imports lie near its start.
bool gives_coverage(const std::string& library) {
  if (std::error_code ignored; !fs::is_regular_file(library, ignored)) return false;
  std::string start(std::size_t{1} << 20U, 0);
  std::ifstream(library, std::ios::binary).read(start.data(), std::ssize(start));
  return start.find("__sanitizer_cov_8bit_counters_init") != std::string::npos;
}

/// From `start` to the end of its line, or nothing.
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
  fs::path path = folder_in("ATTNFUZZ_FUZZERS").value_or(own_folder()) / target.program;
  if (std::error_code ignored; fs::exists(path, ignored)) return path;
  throw Error(fmt::format(
      "{} is not there. Fuzz targets are programs of their own, built by clang. In a checkout, `./run fuzz "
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
  // A worker has a clock of its own, which allows for large cases and a loaded machine.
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
  if (job.board().state != fuzz::SharedFuzzState::State::stopped)
    throw Error("the fuzz target cannot describe its input:\n" + last_of(job.output()));
  std::istringstream parts(job.output());
  ShownInput shown;
  std::string before;
  std::string text;
  for (std::string* part : {&before, &shown.kind, &shown.subject, &shown.text, &text})
    std::getline(parts, *part, '\0');
  // What sort of text it is, only the readers could say.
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
  const std::string path = program.write(name + ".board", "");
  board_ = fuzz::map_board(path);
  board_->limit = limit;
  Command command = start_for(report);
  command.insert(command.end(), program.command().begin(), program.command().end());
  command.push_back("--board=" + path);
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
  using enum fuzz::SharedFuzzState::State;
  const fuzz::SharedFuzzState& board = *board_;
  if (board.state == in_trouble) throw Error(board.detail.get());
  if (board.state == failed) {
    return FailedInput{board.input.get(),
                       {board.fault, board.call, board.detail.get()},
                       std::string(name_of(board.fault)),
                       "",
                       board.executions - 1};
  }
  if (board.state != running && board.executions > 0 && process_->ending() == "exit code 0") return {};
  if (board.state == stopped) return {};
  return crash();
}

FailedInput FuzzJob::crash() const {
  constexpr std::string_view kSummary = "SUMMARY: ";
  std::string summary = line_from(output_, kSummary);
  if (process_->was_killed() || summary.find("out-of-memory") != std::string::npos)
    throw Error("the fuzz target ran out of memory, or was killed");
  // A subject's crash ends its worker, and not this process.
  if (summary.empty() || board_->state != fuzz::SharedFuzzState::State::running ||
      program_.through_worker()) {
    throw Error(fmt::format("the fuzz target ended outside the code under test, with {}\n{}",
                            process_->ending(), summary.empty() ? last_of(output_) : summary));
  }
  summary.erase(0, kSummary.size());
  const std::string symptom = summary.substr(0, summary.find(' ', summary.find(' ') + 1));
  Failure failure{symptom == "libFuzzer: timeout" ? Fault::hang : Fault::crash, 0, summary};
  for (const char* start : {"simt: ", "runtime error: ", "what(): "}) {
    if (const std::string line = line_from(output_, start); !line.empty()) failure.detail += "\n" + line;
  }
  return {board_->input.get(), failure, symptom, output_, board_->executions - 1};
}

}  // namespace attnfuzz::driver
