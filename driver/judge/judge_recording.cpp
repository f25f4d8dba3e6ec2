#include "driver/judge/judge_recording.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "driver/session.hpp"
#include "report/text.hpp"

namespace attnfuzz::driver {
namespace {

/// An --output or --lse that is not an array of the recording may name a separate file.
void add_output_files(const recording::Flags& flags, bool is_only_call, recording::Archive& archive) {
  for (const std::vector<std::string>* names : {&flags.outputs, &flags.lses}) {
    for (const std::string& name : *names) {
      std::error_code ignored;
      if (archive.find(name) != nullptr || !std::filesystem::is_regular_file(name, ignored)) continue;
      if (!is_only_call)
        throw Error("has several calls, and does not say to which of them " + name + " belongs");
      const recording::Role role = names == &flags.outputs ? recording::Role::out : recording::Role::lse;
      naming_file(name, [&] { recording::add_result_file(name, role, archive); });
    }
  }
}

std::string judge_command(const Options& options, const recording::Source& source,
                          const std::string& output) {
  std::string command = options.program + " judge " + path_word(source.path);
  if (source.is_loose) {
    for (const auto& companion : source.companions) command += " " + path_word(companion);
  }
  const recording::Flags& flags = options.recording;
  const auto add = [&](std::string_view name, const std::string& value) {
    command += fmt::format(" {}{}{}", recording::flag_of(name),
                           name == "causal" || value.starts_with('-') ? '=' : ' ', report::shell_word(value));
  };
  for (const auto& [name, value] : flags.settings) add(name, value);
  for (const std::string& pair : flags.tensors) add("tensor", pair);
  for (const std::string& name : flags.ignored) add("ignore", name);
  const std::size_t index = std::ranges::find(flags.outputs, output) - flags.outputs.begin();
  if (index < flags.outputs.size()) add("output", output);
  if (!flags.lses.empty()) add("lse", flags.lses[index < flags.lses.size() ? index : 0]);
  if (options.rows) add("rows", std::to_string(*options.rows));
  return command;
}

void warn_of_long_wait(double work) {
  constexpr double kMinutesOfWork = 0x1p40;
  if (work > kMinutesOfWork && isatty(STDERR_FILENO) != 0)
    fmt::print(stderr, "attnfuzz: {:.1e} multiply-adds will take minutes; --rows 1000 judges a sample\n",
               work);
}

}  // namespace

std::vector<recording::Judged> judge_recording(const Options& options, const recording::Source& source) {
  const recording::Judging judging{{options.oracle, options.jobs.value_or(usable_cores())},
                                   options.rows,
                                   source.from_exported_folder,
                                   warn_of_long_wait};
  std::vector<recording::RecordedCall> calls =
      recording::calls_in(recording::read_recording(source), options.recording);
  std::vector<recording::Judged> all;
  for (recording::RecordedCall& call : calls) {
    const std::string subject = source.path.string() + (call.place.empty() ? "" : ":" + call.place);
    try {
      add_output_files(options.recording, calls.size() == 1, call.archive);
      for (recording::Judged& judged : recording::judge_call(call, judging)) {
        judged.result.subject = subject + (judged.output.empty() ? "" : ":" + judged.output);
        for (Finding& finding : judged.result.findings) {
          finding.file = source.path;
          finding.replay = judge_command(options, source, judged.output);
        }
        all.push_back(std::move(judged));
      }
    } catch (const Error& error) {
      // If one call cannot be read, the others are still judged.
      if (calls.size() == 1) throw;
      all.push_back({.result = {.subject = subject, .trouble = error.what()}});
    }
    call.archive = {};
  }
  return all;
}

}  // namespace attnfuzz::driver
