#include "driver/fuzz/finding.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "driver/output/finding_files.hpp"
#include "driver/session.hpp"
#include "fuzz/json_mutator.hpp"
#include "harness/worker/interrupt.hpp"
#include "report/text.hpp"
#include "support/stopwatch.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::driver {
namespace {

constexpr const char* kHeading = "attnfuzz-input";
constexpr int kReruns = 3;

/// Returns candidates for shrinking, with the largest cuts first. Each is shorter than the input, or as long
/// but with lower bytes, so shrinking always ends.
std::vector<std::string> simpler_choices(const std::string& bytes) {
  std::vector<std::string> simpler;
  for (std::size_t cut = bytes.size(); cut > 0; cut /= 2)
    simpler.push_back(bytes.substr(0, bytes.size() - cut));
  for (std::size_t length = 8; length > 0; length /= 2) {
    for (std::size_t at = 0; at + length < bytes.size(); at += length) {
      std::string zeroed = std::string(bytes).replace(at, length, length, '\0');
      if (zeroed != bytes) simpler.push_back(std::move(zeroed));
      simpler.push_back(std::string(bytes).erase(at, length));
    }
  }
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    for (int lower = 1; lower < std::min<int>(static_cast<unsigned char>(bytes[at]), 4); ++lower)
      simpler.push_back(std::string(bytes).replace(at, 1, 1, static_cast<char>(lower)));
  }
  return simpler;
}

/// The first candidates each lack a JSON member. The rest lack a span of bytes, for text that is not JSON.
std::vector<std::string> simpler_texts(const std::string& text) {
  constexpr std::size_t kMostCuts = 32;
  std::vector<std::string> simpler = fuzz::smaller_json(text);
  for (std::size_t length = text.size() / 2; length > text.size() / kMostCuts; length /= 2) {
    for (std::size_t at = 0; at < text.size(); at += length)
      simpler.push_back(std::string(text).erase(at, length));
  }
  return simpler;
}

/// Each process runs a batch of candidates until one fails, so the budget is a number of processes.
void shrink_input(const FuzzProgram& program, FailedInput& failed, Finding& finding) {
  constexpr std::size_t kBatch = 128;
  std::size_t next = 0;
  bool progressed = false;
  finding.shrink_finished = false;
  for (int left = failed.failure.fault == Fault::hang ? 4 : 300; left > 0; --left) {
    const std::vector<std::string> simpler =
        (program.target().is_text ? simpler_texts : simpler_choices)(failed.bytes);
    if (next >= simpler.size()) {
      finding.shrink_finished = !progressed || simpler.empty();
      if (finding.shrink_finished) return;
      next = 0;
      progressed = false;
    }
    const auto batch = std::span(simpler).subspan(next, std::min(kBatch, simpler.size() - next));
    const std::optional<FailedInput> found = program.first_failure(batch, false);
    const std::size_t tried = found ? found->execution + 1 : batch.size();
    finding.shrink_runs += static_cast<int>(tried);
    next += tried;
    if (!found || found->symptom != failed.symptom) continue;
    failed.bytes = found->bytes;
    progressed = true;
    --next;
  }
}

void rerun_input(const FuzzProgram& program, FailedInput& failed, Finding& finding) {
  for (int left = failed.failure.fault == Fault::hang ? 1 : kReruns; left > 0; --left) {
    const auto again = program.first_failure({&failed.bytes, 1}, finding.reproduced == 0);
    ++finding.reruns;
    if (again && again->symptom == failed.symptom && finding.reproduced++ == 0) failed = *again;
  }
}

void describe_in(Finding& finding, const FuzzProgram& program, const FailedInput& failed) {
  const ShownInput shown = program.show(failed.bytes);
  finding.property = shown.kind;
  finding.failure = failed.failure;
  finding.input = shown.text;
  finding.smallest = shown.c.value_or(Case{});
}

/// The first two lines of the file are for --replay. The rest describes the failure to the user.
std::string save_input(const Options& options, const FuzzProgram& program, const FailedInput& failed,
                       const Finding& finding) {
  std::string text = fmt::format("{} {}\nbytes ", kHeading, program.target().name);
  std::uint64_t hash = 0;
  for (const char byte : failed.bytes) {
    text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    hash = mix_bits(hash + static_cast<unsigned char>(byte) + 1);
  }
  text += fmt::format("\n\n{}: {}\n", name_of(failed.failure.fault), failed.failure.detail);
  for (const std::string& part :
       {finding.input, finding.smallest.empty() ? "" : case_text(finding.smallest), failed.report})
    text += part.empty() ? "" : "\n" + report::printable(part) + "\n";
  const std::string name = fmt::format("{}-{:04x}.txt", program.target().name, hash & 0xffffU);
  return write_new_file(std::filesystem::path(options.out.value_or(kDefaultOut)) / name, text).string();
}

std::string load_input(const std::string& path, const fuzz::TargetInfo& target) {
  std::string raw = read_file(path);
  // A corpus input is raw bytes. A saved input is text, and an editor may have added a byte-order mark to it.
  const bool is_saved = path.ends_with(".txt") || raw.find(kHeading) <= 3;
  const std::string text = is_saved ? naming_file(path, [&] { return decode_text(raw); }) : raw;
  if (!text.starts_with(kHeading)) {
    // A case file would decode without an error, but to an unrelated case.
    if (!target.is_text && text.find(kCaseFormat) != std::string::npos)
      throw Error(path + ": is a case, not a fuzzer's input; run it with `attnfuzz replay`");
    return raw;
  }
  std::string word;
  std::string name;
  std::string line;
  std::istringstream stream(text);
  std::getline(stream >> word >> name >> word, line);
  if (name != target.name) throw Error(fmt::format("{}: is an input of {}, not {}", path, name, target.name));
  std::erase_if(line, [](char c) { return c == ' ' || c == '\r'; });
  std::string bytes;
  bool is_well_formed = word == "bytes" && line.size() % 2 == 0;
  for (const char* at = line.c_str(); is_well_formed && *at != 0; at += 2) {
    unsigned char byte = 0;
    is_well_formed = std::from_chars(at, at + 2, byte, 16).ptr == at + 2;
    bytes.push_back(static_cast<char>(byte));
  }
  if (!is_well_formed)
    throw Error(path + ": its second line must be \"bytes\" and pairs of hexadecimal digits");
  return bytes;
}

std::string input_replay_command(const Options& options, const FuzzProgram& program,
                                 const std::string& file) {
  return fmt::format("{} fuzz {} --replay {}{}", options.program, program.target().name, path_word(file),
                     hang_timeout_flag(options));
}

void add_input_finding(const Options& options, const FuzzProgram& program, const FailedInput& first,
                       SubjectResult& result) {
  const Stopwatch watch;
  FailedInput failed = first;
  Finding finding{.property = program.target().name,
                  .failure = first.failure,
                  .case_index = first.execution,
                  .bytes_before = std::ssize(first.bytes)};
  try {
    describe_in(finding, program, first);
    shrink_input(program, failed, finding);
    finding.shrink_seconds = watch.seconds();
    rerun_input(program, failed, finding);
    describe_in(finding, program, failed);
  } catch (const Interrupted&) {
    failed = first;
    finding.shrink_finished = false;
  } catch (const Error& error) {
    failed = first;
    finding.shrink_finished = false;
    result.remarks.emplace_back(error.what());
  }
  try {
    finding.file = save_input(options, program, failed, finding);
    finding.replay = input_replay_command(options, program, finding.file);
  } catch (const Error& error) {
    result.remarks.emplace_back(error.what());
  }
  if (failed.failure.fault == Fault::hang && finding.reproduced == 0)
    throw Error("an input took too long once, so the machine may be at fault. To try it: " + finding.replay);
  result.findings.push_back(std::move(finding));
}

/// Reruns the case on the bundled subject, which has no sanitizers. Returns false if it passes there.
bool add_bundled_finding(Options options, const ShownInput& shown, std::int64_t index,
                         const SuiteObserver& observer, SubjectResult& result) {
  options.subjects = {shown.subject};
  options.device = DeviceChoice::cpu;
  Worker worker(find_subjects(options).subjects.at(0), worker_settings(options));
  const Outcome outcome = worker.run(*shown.c);
  if (!outcome.failure ||
      (outcome.failed_with(Fault::refusal) && violation(worker.subject().contract, *shown.c)))
    return false;
  const auto keep = [&](Finding& finding, const Diagnose& diagnose) {
    finding.property = shown.kind;
    observer.keep(finding, diagnose);
    if (!finding.file.empty())
      finding.replay = replay_line(options, finding.file, replay_flags(options, worker.subject()));
    if (auto remark = diagnose(finding)) result.remarks.push_back(*std::move(remark));
  };
  Triage(worker, result.findings, keep).add({*shown.c, *outcome.failure, shown.kind, index});
  return true;
}

}  // namespace

void add_finding(const Options& options, const FuzzProgram& program, const Subject* subject,
                 const FailedInput& failed, const SuiteObserver& observer, SubjectResult& result) {
  if (subject != nullptr) {
    const ShownInput shown = program.show(failed.bytes);
    Worker worker(*subject, worker_settings(options));
    Triage(worker, result.findings, observer.keep)
        .add({*shown.c, failed.failure, shown.kind, failed.execution});
    return;
  }
  // If the input cannot be turned into a failing case, for any reason, the input itself is the finding.
  try {
    const ShownInput shown = program.show(failed.bytes);
    if (shown.c && add_bundled_finding(options, shown, failed.execution, observer, result)) return;
  } catch (const Error& error) {
    result.remarks.emplace_back(error.what());
  } catch (const Interrupted&) {
    result.trouble = "interrupted";
  }
  add_input_finding(options, program, failed, result);
}

void replay_input(const Options& options, const FuzzProgram& program, SubjectResult& result) {
  const std::string bytes = load_input(*options.input, program.target());
  const std::optional<FailedInput> failed = program.first_failure({&bytes, 1}, true);
  result.fuzzing->executions = result.fuzzing->reached = 1;
  ++(failed ? result.failed : result.passed);
  if (!failed) return;
  Finding finding{.file = *options.input, .replay = input_replay_command(options, program, *options.input)};
  describe_in(finding, program, *failed);
  result.findings.push_back(std::move(finding));
}

}  // namespace attnfuzz::driver
