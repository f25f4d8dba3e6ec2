#include "driver/output/finding_files.hpp"

#include <fmt/core.h>

#include "driver/session.hpp"
#include "driver/subjects/python_subjects.hpp"
#include "report/bug_report.hpp"
#include "support/text_file.hpp"

namespace attnfuzz::driver {
namespace {

namespace fs = std::filesystem;

std::string save_as(const Options& options, const std::string& name, const std::string& text) {
  return write_new_file(fs::path(options.out.value_or(kDefaultOut)) / name, text).string();
}

}  // namespace

/// The name has a feature that the case needs and a hash of the case, so a case found twice is saved once.
std::string save_case(const Options& options, const Finding& finding) {
  Case c = finding.smallest;
  c.note = fmt::format("{}: {}", finding.property, name_of(finding.failure.fault));
  const std::string text = case_text(c);
  std::uint64_t hash = 0;
  for (const char letter : text) hash = mix_bits(hash + static_cast<unsigned char>(letter));
  const std::vector<Feature> needs = finding.needs.members();
  const std::string_view about = needs.empty() ? name_of(finding.failure.fault) : name_of(needs.back());
  return save_as(options, fmt::format("{}-{:04x}.json", about, hash & 0xffffU), text);
}

std::string save_script(const Options& options, const Finding& finding, const std::string& script) {
  // With a dash in its name, the script cannot shadow a Python module that it imports.
  return save_as(options, fs::path(finding.file).stem().string() + "-script.py", script);
}

void save_refuting_case(const Options& options, Finding& finding) {
  // A saved case that is only replayed leaves no files, unless a folder was named for them.
  if (!finding.refuting || finding.file.empty() || (finding.case_index < 0 && !options.out)) return;
  finding.refuting_file =
      save_as(options, fs::path(finding.file).stem().string() + "-larger.json", case_text(*finding.refuting));
}

std::string hang_timeout_flag(const Options& options) {
  return options.hang_seconds == kDefaultHangSeconds
             ? ""
             : fmt::format(" --hang-timeout {}s", options.hang_seconds);
}

std::string replay_flags(const Options& options, const Subject& subject) {
  std::string flags = " --subject " + path_word(subject.label);
  if (options.device != DeviceChoice::automatic)
    flags += fmt::format(" --device {}", name_of(options.device));
  if (!options.contract_file.empty()) flags += " --contract " + path_word(options.contract_file);
  if (options.untrusted) flags += " --untrusted";
  flags += calling_flags(options.calling);
  if (!options.python.empty()) flags += " --python " + path_word(options.python);
  if (options.sanitizer != Sanitizer::none)
    flags += fmt::format(" --sanitizer {}", name_of(options.sanitizer));
  return flags + hang_timeout_flag(options);
}

std::string replay_line(const Options& options, const std::string& file, const std::string& flags) {
  return fmt::format("{} replay {}{}", options.program, path_word(file), flags);
}

void set_replay_line(const Options& options, const Contract& contract, const std::string& flags,
                     Finding& finding) {
  finding.replay =
      replay_line(options, finding.file, flags) + (violation(contract, finding.smallest) ? " --strict" : "");
}

void adopt_findings(const Options& options, SubjectResult& result, const std::string& flags) {
  for (std::vector<Finding>* findings : {&result.findings, &result.outside_findings}) {
    for (Finding& finding : *findings) {
      finding.file = save_case(options, finding);
      save_refuting_case(options, finding);
      set_replay_line(options, parse_contract(result.contract), flags, finding);
      const std::string bug_report = report::bug_report_path(finding);
      finding.script =
          is_there(finding.script) ? save_script(options, finding, read_file(finding.script)) : "";
      if (!finding.script.empty() && is_there(bug_report))
        write_new_file(report::bug_report_path(finding), read_file(bug_report));
    }
  }
}

}  // namespace attnfuzz::driver
