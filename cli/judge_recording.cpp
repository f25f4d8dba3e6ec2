#include "cli/judge_recording.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "cli/judge_merge.hpp"
#include "cli/session.hpp"
#include "oracle/exercised.hpp"
#include "problem/describe.hpp"
#include "problem/error.hpp"
#include "problem/stopwatch.hpp"
#include "recording/recording.hpp"
#include "report/text.hpp"

namespace attnfuzz::cli {
namespace {

using recording::RecordedOutput;
using recording::Recording;
using Rows = std::vector<oracle::RowRange>;

/// In multiply-adds: minutes, and days.
constexpr double kSlowWork = 0x1p40;
constexpr double kMostWork = 0x1p50;
/// Past so many keys, the loss of one seldom shows on ordinary values.
constexpr std::int64_t kBlindKeys = 2048;

/// Flags that make a cause part of what was meant.
constexpr std::pair<std::string_view, std::string_view> kConventions[] = {
    {"top_left", "--alignment top_left"},
    {"lse_base_2", "--lse-base 2"},
    {"lse_shift_position", "--alibi-shift position"},
    {"lse_shift_length_difference", "--alibi-shift length_difference"},
    {"lse_shift_row", "--alibi-shift row"}};

/// An output that is no array of the recording may be a file of its own.
void add_output_files(const recording::Flags& flags, recording::Archive& archive) {
  for (const std::vector<std::string>* names : {&flags.outputs, &flags.lses}) {
    for (const std::string& name : *names) {
      std::error_code ignored;
      if (archive.find(name) != nullptr || !std::filesystem::is_regular_file(name, ignored)) continue;
      try {
        recording::add_result_file(
            name, names == &flags.outputs ? recording::Role::out : recording::Role::lse, archive);
      } catch (const Error& error) {
        throw Error(name + ": " + error.what());
      }
    }
  }
}

std::string judge_command(const Options& options, const recording::Source& source,
                          const std::string& output) {
  std::string command = options.program + " judge " + path_word(source.path);
  if (source.path.extension() == ".npy") {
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

double largest_difference(const RecordedOutput& a, const RecordedOutput& b, const Rows& rows) {
  const Heads& heads = a.semantics.heads;
  double largest = 0;
  for (const auto& [request, begin, end] : rows) {
    for (std::int64_t row = begin; row < end; ++row) {
      for (int head = 0; head < heads.q; ++head) {
        for (int c = 0; c < heads.v_size; ++c)
          largest = std::max<double>(largest, std::abs(a.views[request].out.at(row, head, c) -
                                                       b.views[request].out.at(row, head, c)));
      }
    }
  }
  return largest;
}

void suggest_convention(const Explanation& explanation, std::vector<std::string>& remarks) {
  const auto is_eager = [](const Cause& cause) {
    return cause.departures.size() == 1 && cause.departures.front().name == name_of(Step::narrow_scores);
  };
  if (std::ranges::any_of(explanation.consistent_with, is_eager)) {
    remarks.emplace_back(
        "eager attention keeps its scores in 16 bits; if this is that, give --arithmetic narrow_scores");
  } else if (!explanation.consistent_with.empty()) {
    remarks.emplace_back("if the kernel is meant to take a coarser step, --arithmetic declares it");
  }
  if (explanation.causes.empty()) return;
  const Cause& cause = explanation.causes.front();
  std::vector<std::string_view> flags;
  for (const auto& [name, flag] : kConventions) {
    if (std::ranges::count(cause.departures, name, &Departure::name) > 0) flags.push_back(flag);
  }
  if (flags.size() == cause.departures.size())
    remarks.push_back(
        fmt::format("if that is the kernel's convention and was meant, give {}", fmt::join(flags, " ")));
}

void count_features(const Recording& recorded, const oracle::Problem& problem, bool passed,
                    SubjectResult& result) {
  const Features used = recorded.math_features();
  const Features moved = passed ? oracle::exercised(problem, used) : Features();
  for (const Feature feature : used.members()) result.features[feature] = moved.has(feature) ? 1 : 0;
}

Verdict verdict_of(const Options& options, const oracle::Problem& problem, const RecordedOutput& output,
                   int threads) {
  // Less is done on a few cores before CUDA has started.
  constexpr double kWorthStartingTheGpu = 0x1p34;
  if (options.oracle == oracle::Precision::fp64 && oracle::pays_on_gpu(problem, kWorthStartingTheGpu)) {
    try {
      return oracle::judge(problem, output.views, {oracle::Precision::gpu});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): there is no GPU, or no room on it.
    }
  }
  return oracle::judge(problem, output.views, {options.oracle, threads});
}

SubjectResult judge_output(const Options& options, Recording& recorded, const RecordedOutput& output,
                           const Rows& rows) {
  const Stopwatch watch;
  const oracle::Problem problem{output.semantics, recorded.requests(), rows};
  const int threads = options.jobs.value_or(usable_cores());
  const Verdict verdict = verdict_of(options, problem, output, threads);
  SubjectResult result{.tally = verdict.tally, .remarks = recorded.notes()};
  result.remarks.insert(result.remarks.end(), output.notes.begin(), output.notes.end());
  count_features(recorded, problem, !verdict.mismatch, result);
  if (verdict.mismatch) {
    Finding& finding = result.findings.emplace_back(Finding{
        .property = "matches-oracle",
        .failure = {fault_of(*verdict.mismatch), 0, describe(*verdict.mismatch, recorded.outline(), false)}});
    finding.recorded_call = recorded.describe(output);
    finding.explanation = oracle::explain(
        {problem, output.views, recorded.other_inputs(), recorded.page_size(), recorded.has_tree()}, threads);
    suggest_convention(*finding.explanation, result.remarks);
  } else if (verdict.tally.judged == 0) {
    result.trouble = verdict.tally.not_judged == 0 ? "it has no row to judge"
                                                   : "nothing could be judged: the inputs hold NaN or "
                                                     "infinity, or a right kernel could give any answer";
  }
  result.failed = verdict.mismatch ? 1 : 0;
  result.passed = status_of(result) == Status::pass ? 1 : 0;
  result.seconds = watch.seconds();
  return result;
}

}  // namespace

std::vector<Judged> judge_recording(const Options& options, const recording::Source& source) {
  recording::Archive archive = recording::read_recording(source);
  const recording::Flags& flags = options.recording;
  add_output_files(flags, archive);
  if (recording::is_merge(archive, flags))
    return judge_merge(options, source, archive,
                       [&](const auto& output) { return judge_command(options, source, output); });
  Recording recorded = Recording::read(std::move(archive), flags);
  const Rows rows = options.rows ? recorded.some_rows(*options.rows) : recorded.rows();
  const double work = recorded.work(rows);
  if (work > kMostWork)
    throw Error(fmt::format(
        "takes {:.1e} multiply-adds, past the limit of 2^50; give --rows 1000 to judge a sample", work));
  if (work > kSlowWork && isatty(STDERR_FILENO) != 0)
    fmt::print(stderr, "attnfuzz: {:.1e} multiply-adds will take minutes; --rows 1000 judges a sample\n",
               work);
  const bool long_rows = std::ranges::any_of(recorded.requests(),
                                             [](const auto& request) { return request.kv_len > kBlindKeys; });

  std::vector<Judged> all;
  const std::vector<RecordedOutput>& outputs = recorded.outputs();
  for (const RecordedOutput& output : outputs) {
    SubjectResult result = judge_output(options, recorded, output, rows);
    const bool named = !flags.outputs.empty();
    result.subject = source.path.string() + (named ? ":" + output.name : "");
    result.sampled = work < recorded.work(recorded.rows()) ? 1 : 0;
    for (Finding& finding : result.findings) {
      finding.file = source.path;
      finding.replay = judge_command(options, source, output.name);
    }
    if (!source.from_exported_folder) {
      if (result.findings.empty())
        result.remarks.insert(result.remarks.begin(), "read as " + recorded.describe(output));
      if (&output != &outputs.front()) {
        result.remarks.push_back(fmt::format("differs from {} by up to {:.3g}", outputs.front().name,
                                             largest_difference(outputs.front(), output, rows)));
      }
      if (result.tally.judged > 0 && result.tally.not_judged > result.tally.judged)
        result.remarks.emplace_back("most elements could not be judged; the inputs may hold NaN or infinity");
      if (long_rows && result.passed > 0)
        result.remarks.emplace_back(
            "among thousands of keys with ordinary values, one that is lost can pass; `export` writes inputs "
            "that show it");
    }
    all.push_back({named ? output.name : "", std::move(result), work});
  }
  return all;
}

}  // namespace attnfuzz::cli
