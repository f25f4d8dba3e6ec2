#include "report/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "report/bug_report.hpp"
#include "report/scope.hpp"
#include "support/words.hpp"

namespace attnfuzz::report {
namespace {

constexpr std::size_t kWidth = 110;
constexpr std::size_t kIndent = 10;
constexpr std::size_t kScopeIndent = 14;

std::string painted(std::string_view word, Status status, bool colour) {
  constexpr std::array kCodes{"32", "1;31", "33"};
  return colour ? fmt::format("\x1b[{}m{}\x1b[0m", kCodes.at(static_cast<std::size_t>(status)), word)
                : std::string(word);
}

/// Formats a labelled line. Further lines of `text` are indented, so they cannot imitate a report line.
std::string row(std::string_view label, std::string_view text, std::size_t indent = kIndent) {
  std::string line = fmt::format("  {:<{}}", label, indent - 2);
  for (const char c : printable(text)) {
    line += c;
    if (c == '\n') line.append(indent, ' ');
  }
  return line + '\n';
}

std::string rows(const std::vector<Line>& lines) {
  std::string text;
  for (const Line& line : lines) text += row(line.label, line.text);
  return text;
}

const char* label_of(Fault fault) {
  return std::array{"output", "lse",  "input", "memory", "bits",  "refused", "error", "crash",
                    "hang",   "plan", "error", "report", "cache", "excess",  "grad",  "state"}
      .at(static_cast<std::size_t>(fault));
}

std::string property_lines(const SubjectResult& result, bool colour) {
  std::string text;
  for (const PropertyCount& count : result.properties) {
    const Status status = count.failed > 0  ? Status::fail
                          : count.cases > 0 ? Status::pass
                                            : Status::no_verdict;
    const char* word = std::array{"ok      ", "FAILED  ", "none    "}.at(static_cast<std::size_t>(status));
    text += fmt::format("  {}{:<22}{:>7} {}", painted(word, status, colour), count.name,
                        with_commas(count.cases), count.cases == 1 ? "case" : "cases");
    if (count.failed > 0) text += fmt::format(", {} failed", with_commas(count.failed));
    if (count.compared_bitwise > 0)
      text += fmt::format(", {} bit for bit", with_commas(count.compared_bitwise));
    text += '\n';
  }
  return text;
}

std::string count_line(const SubjectResult& result, bool colour) {
  const Status status = status_of(result);
  if (status == Status::fail) {
    return fmt::format("  {}{} of {}\n", painted("FAILED  ", status, colour), with_commas(result.failed),
                       counted(result.passed + result.failed, "case"));
  }
  return fmt::format("  {}{}\n", painted("passed  ", status, colour), counted(result.passed, "case"));
}

std::string coverage_lines(const SubjectResult& result) {
  // A tab stands in for the space between a name and its count, so that no line is broken there.
  std::string covered = folded(exercised_features(result, "\t"), kIndent);
  if (covered.empty()) return "";
  std::ranges::replace(covered, '\t', ' ');
  const std::string missed = result.findings.empty() ? unreached_features(result).text() : "";
  return row("covered", covered) + (missed.empty() ? "" : row("missed", folded(missed, kIndent)));
}

/// A result counts each feature of its contract, and so also the feature that names the contract's operation.
const OperationInfo& operation_of(const SubjectResult& result) {
  for (const OperationInfo& operation : Operations::kInfos) {
    if (operation.marker && result.features.contains(*operation.marker)) return operation;
  }
  return Operations::kInfos.front();
}

void add_tally(const SubjectResult& result, bool verbose, std::vector<Line>& lines) {
  const Tally& tally = result.tally;
  const OperationInfo& operation = operation_of(result);
  std::string judged = counted(tally.judged, operation.judged);
  if (operation.has_tensors && tally.judged > 0 && tally.wrong == 0)
    judged += fmt::format(", the worst at {:.3f} of its bound", std::floor(tally.worst_ratio * 1000) / 1000);
  if (result.unlike_vllm > 0)
    judged += fmt::format("; {} of them are right, but differ from vLLM's", with_commas(result.unlike_vllm));
  if (verbose && tally.not_judged > 0)
    judged += fmt::format("; {} more could not be judged", with_commas(tally.not_judged));
  if (tally.judged > 0 || !result.fuzzing) lines.push_back({"judged", judged});
  if (!verbose) return;
  if (result.too_large > 0)
    lines.push_back({"skipped", fmt::format("{} too large for {} (\"max_work\")",
                                            counted(result.too_large, "case"), result.device)});
  if (result.outside > 0)
    lines.push_back({"skipped", counted(result.outside, "case") + " outside the contract"});
}

std::string fuzzing_text(const Fuzzing& fuzzing) {
  const auto executions = static_cast<double>(fuzzing.executions);
  const auto per = [&](double seconds) {
    return with_commas(std::llround(executions / std::max(seconds, 1e-3)));
  };
  return fmt::format(
      "{} in {:.1f} s: {} a second, {} per CPU-second of the fuzzer\n"
      "{:.1f}% reached the code under test; {} in the working corpus",
      counted(fuzzing.executions, "execution"), fuzzing.seconds, per(fuzzing.seconds),
      per(fuzzing.cpu_seconds), 100 * static_cast<double>(fuzzing.reached) / executions,
      counted(fuzzing.kept, "input"));
}

}  // namespace

std::string folded(std::string text, std::size_t indent) {
  std::size_t start = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\n') start = at + 1;
    const std::size_t space = at >= start + kWidth - indent ? text.rfind(' ', at) : std::string::npos;
    if (space == std::string::npos || space <= start) continue;
    text[space] = '\n';
    start = space + 1;
  }
  return text;
}

std::string exercised_features(const SubjectResult& result, std::string_view gap) {
  std::vector<std::string> exercised;
  for (const auto& [feature, count] : result.features) {
    if (count > 0) exercised.push_back(fmt::format("{}{}{}", name_of(feature), gap, with_commas(count)));
  }
  return fmt::format("{}", fmt::join(exercised, ", "));
}

std::string origin_text(const Finding& finding) {
  if (finding.case_index < 0) return "";
  if (!finding.shrink_finished && finding.shrink_runs == 0) return "  (not shrunk)";
  return fmt::format("  ({} from {} in {:.1f} s)", finding.shrink_finished ? "shrunk" : "partly shrunk",
                     finding.bytes_before < 0
                         ? counted(finding.requests_before, finding.smallest.operation().item)
                         : counted(finding.bytes_before, "byte"),
                     finding.shrink_seconds);
}

std::vector<Line> finding_lines(const Finding& finding, bool for_terminal) {
  std::vector<Line> lines;
  const std::vector<std::string> calls = describe(finding.smallest);
  const bool recorded = !finding.recorded_call.empty();
  const bool is_inaccurate = finding.failure.fault == Fault::inaccurate;
  if (!finding.input.empty()) lines.push_back({"input", finding.input});
  if (recorded) lines.push_back({"call", finding.recorded_call});
  if (is_inaccurate)
    lines.push_back(
        {"case", counted(std::ssize(calls), "call") + " like this, with other seeds:\n" + calls.front()});
  for (std::size_t i = 0; i < calls.size() && !is_inaccurate; ++i)
    lines.push_back({calls.size() == 1 ? "case" : fmt::format("call {}", i), calls[i]});
  const bool ran_a_case =
      recorded || !finding.smallest.empty() || finding.failure.fault != Fault::wrong_output;
  const std::string call =
      calls.size() <= 1 || is_inaccurate ? "" : fmt::format("call {}, ", finding.failure.call);
  lines.push_back({ran_a_case ? label_of(finding.failure.fault) : "wrong", call + finding.failure.detail});
  for (const auto& [label, text] : explanation_lines(finding))
    lines.push_back({label, for_terminal ? folded(text, kIndent) : text});
  if (const std::string map = for_terminal && finding.explanation ? small_map(*finding.explanation) : "";
      !map.empty())
    lines.push_back({"map", map});
  if (finding.reruns > 0) {
    lines.push_back({"seen", fmt::format("in {}, first in case {}; reproduced in {} of {}",
                                         counted(finding.failing_cases, "case"), finding.case_index,
                                         finding.reproduced, counted(finding.reruns, "fresh worker"))});
  } else if (finding.case_index >= 0) {
    lines.push_back(
        {"seen",
         fmt::format("in {}, first in case {}; the run ended before it was reproduced in a fresh worker",
                     counted(finding.failing_cases, "case"), finding.case_index)});
  } else if (finding.failing_cases > 1) {
    lines.push_back({"seen", "in " + counted(finding.failing_cases, "case")});
  }
  if (!finding.contract_hint.empty()) lines.push_back({"note", finding.contract_hint});
  if (!finding.script.empty()) lines.push_back({"script", finding.script});
  if (std::error_code ignored; std::filesystem::exists(bug_report_path(finding), ignored))
    lines.push_back({"report", bug_report_path(finding)});
  if (finding.file.empty() && !recorded) {
    lines.push_back({"unsaved", case_text(finding.smallest)});
  } else if (!finding.replay.empty()) {
    lines.push_back({"replay", finding.replay});
  }
  return lines;
}

std::string finding_text(const std::string& subject, const Finding& finding, bool colour, bool outside) {
  return fmt::format(
      "{}  {}  {}{}\n{}",
      outside ? painted("OUTSIDE", Status::no_verdict, colour) : painted("FAIL", Status::fail, colour),
      printable(subject), finding.property, origin_text(finding), rows(finding_lines(finding, true)));
}

std::string failure_notice(const std::string& subject, std::int64_t case_index, const Failure& failure) {
  return printable(fmt::format("Shrinking case {} of {}, which failed with {}: {}\n", case_index, subject,
                               name_of(failure.fault), first_line(failure.detail)));
}

std::string finding_notice(const std::string& subject, const Finding& finding) {
  std::vector<Line> lines = finding_lines(finding, true);
  std::erase_if(lines, [&](const Line& line) {
    const bool is_case = line.label == "case" || line.label.starts_with("call");
    return !is_case && line.label != label_of(finding.failure.fault) && line.label != "cause" &&
           line.label != "when" && line.label != "replay";
  });
  for (Line& line : lines) {
    if (line.label == label_of(finding.failure.fault)) line.text = first_line(line.text);
  }
  const bool outside = !finding.outside_line.empty();
  return fmt::format("Found a failure of {}{}. The run goes on.\n{}", printable(subject),
                     outside ? " just outside its contract" : "", rows(lines));
}

std::string case_excerpt(const Finding& finding) {
  constexpr std::size_t kMostBytes = 8192;
  if (finding.smallest.empty()) return "";
  const std::string text = case_text(finding.smallest);
  return text.size() <= kMostBytes
             ? text
             : text.substr(0, text.rfind('\n', kMostBytes) + 1) + "... and more: see its file\n";
}

std::string known_text(const KnownCount& known) {
  if (known.matched == 0) return "was not reached: no case met its condition";
  if (known.failed == 0)
    return fmt::format("now passes, in all {} that meet its condition; it can be removed",
                       counted(known.matched, "case"));
  return fmt::format("still fails, in {} of {}", with_commas(known.failed), counted(known.matched, "case"));
}

std::vector<Line> summary_lines(const SubjectResult& result, bool verbose) {
  std::vector<Line> lines;
  if (cases_done(result) > 0) add_tally(result, verbose, lines);
  if (result.fuzzing && result.fuzzing->jobs > 0 && result.fuzzing->executions > 0)
    lines.push_back({"fuzzed", fuzzing_text(*result.fuzzing)});
  if (const auto& [right, refused, failed] = result.just_outside;
      failed > 0 || (verbose && right + refused > 0)) {
    lines.push_back({"outside", fmt::format("{} just outside the contract: {} right, {} refused, {} failed",
                                            counted(right + refused + failed, "case"), with_commas(right),
                                            with_commas(refused), with_commas(failed))});
  }
  if (result.warm_ups > 0) {
    lines.push_back(
        {"warm-up", counted(result.warm_ups, "wrong result") +
                        " came while a compiler or an autotuner ran, and each such case was run again"});
  }
  for (const KnownCount& known : result.known)
    lines.push_back({"known", fmt::format("\"{}\" {}", known.reason, known_text(known))});
  for (const std::string& remark : result.remarks) lines.push_back({"note", remark});
  if (const std::string why = trouble_of(result); !why.empty())
    lines.push_back({result.trouble.empty() ? "unsure" : "stopped", why});
  return lines;
}

std::string summary_text(const SubjectResult& result) { return rows(summary_lines(result, false)); }

std::string subject_text(const SubjectResult& result, bool colour, bool verbose) {
  std::string text =
      printable(result.subject) + (result.device.empty() ? "" : " on " + printable(result.device)) + '\n';
  if (cases_done(result) > 0)
    text += verbose ? property_lines(result, colour) + coverage_lines(result) : count_line(result, colour);
  text += rows(summary_lines(result, verbose));
  for (const Finding& finding : result.findings) text += '\n' + finding_text(result.subject, finding, colour);
  for (const Finding& finding : result.outside_findings)
    text += '\n' + finding_text(result.subject, finding, colour, true);
  return text;
}

std::string scope_text(const Result& result) {
  std::string text;
  for (const auto& [title, lines] : scope_blocks(result)) {
    text += "Scope of " + printable(title) + '\n';
    for (const Line& line : lines) text += row(line.label, folded(line.text, kScopeIndent), kScopeIndent);
  }
  return text;
}

std::string verdict_text(const Result& result, bool colour) {
  std::int64_t passed = 0;
  std::int64_t failed = 0;
  std::int64_t findings = 0;
  std::string error = result.trouble;
  for (const SubjectResult& subject : result.subjects) {
    passed += subject.passed;
    failed += subject.failed;
    findings += std::ssize(subject.findings);
    if (error.empty() && !trouble_of(subject).empty())
      error = fmt::format("{}: {}", subject.subject, trouble_of(subject));
  }
  const Status status = status_of(result);
  switch (status) {
    case Status::pass:
      return fmt::format("{}  {} in {:.1f} s\n", painted("PASS", status, colour), counted(passed, "case"),
                         result.seconds);
    case Status::fail:
      return fmt::format("{}  {}; {} of {} failed, in {:.1f} s\n", painted("FAILED", status, colour),
                         counted(findings, "finding"), with_commas(failed), counted(passed + failed, "case"),
                         result.seconds);
    case Status::no_verdict: break;
  }
  return fmt::format("{}  {}\n", painted("NO VERDICT", status, colour), printable(first_line(error)));
}

}  // namespace attnfuzz::report
