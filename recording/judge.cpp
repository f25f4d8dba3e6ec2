#include "recording/judge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "oracle/attention/exercised.hpp"
#include "oracle/attention/geometry.hpp"
#include "problem/attention/case.hpp"
#include "problem/attention/describe.hpp"
#include "recording/attention/doubts.hpp"
#include "recording/merge/judge.hpp"
#include "recording/merge/reader.hpp"
#include "recording/unknown.hpp"
#include "support/error.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz::recording {
namespace {

using Rows = std::vector<oracle::RowRange>;

/// So many multiply-adds would take days.
constexpr double kMostWork = 0x1p50;

/// Flags that make a cause part of what was meant.
constexpr std::pair<std::string_view, std::string_view> kConventions[] = {
    {"top_left", "--alignment top_left"},
    {"lse_base_2", "--lse-base 2"},
    {"lse_shift_position", "--alibi-shift position"},
    {"lse_shift_position_without_window", "--alibi-shift position_without_window"},
    {"lse_shift_length_difference", "--alibi-shift length_difference"},
    {"lse_shift_row", "--alibi-shift row"}};

/// The kernels that are known to take a coarser step.
constexpr std::pair<Step, std::string_view> kKnownSteps[] = {
    {Step::narrow_scores, "eager attention keeps its scores in 16 bits"},
    {Step::truncation, "AMD's default kernels round towards zero"},
    {Step::bf16_operands, "a TPU rounds fp32 operands to bf16"}};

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
  const std::size_t before = remarks.size();
  for (const auto& [step, kernels] : kKnownSteps) {
    const auto is_it = [name = name_of(step)](const Cause& cause) {
      return cause.departures.size() == 1 && cause.departures.front().name == name;
    };
    if (std::ranges::any_of(explanation.consistent_with, is_it))
      remarks.push_back(fmt::format("{}; if this is that, give --arithmetic {}", kernels, name_of(step)));
  }
  if (remarks.size() == before && !explanation.consistent_with.empty())
    remarks.emplace_back("if the kernel is meant to take a coarser step, --arithmetic declares it");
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

Verdict verdict_of(const oracle::Problem& problem, const RecordedOutput& output,
                   const oracle::Method& method) {
  // Less is done on a few cores before CUDA has started.
  constexpr double kWorthStartingTheGpu = 0x1p34;
  if (method.precision == oracle::Precision::fp64 && oracle::pays_on_gpu(problem, kWorthStartingTheGpu)) {
    try {
      return oracle::judge(problem, output.views, {oracle::Precision::gpu, method.threads});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): there is no GPU, or no room on it.
    }
  }
  return oracle::judge(problem, output.views, method);
}

Rows rows_to_judge(const Recording& recorded, const Judging& judging) {
  return judging.rows ? recorded.some_rows(*judging.rows) : recorded.rows();
}

/// Why a wrong output may be right after all. The result is empty if it is wrong however the call is read.
std::string excuse_for(const Recording& recorded, std::size_t index, const Judging& judging) {
  for (Doubt& doubt : doubts_about(recorded, recorded.outputs()[index])) {
    const Recording other(std::move(doubt.call), std::move(doubt.settings));
    const RecordedOutput& output = other.outputs()[index];
    const Rows rows = rows_to_judge(other, judging);
    if (!verdict_of({output.semantics, other.requests(), rows}, output, judging.method).mismatch)
      return "the output is wrong as it was read, but not if " + doubt.condition;
  }
  return "";
}

/// Why the lack of a mismatch is no pass. The result is empty if it is one.
std::string why_no_pass(const Recording& recorded, const Verdict& verdict) {
  if (verdict.unjudged && recorded.judges_masked_rows()) {
    return "the mask leaves many rows no key, and most of a request could not be judged; to leave those rows "
           "out, give --masked-rows skip";
  }
  if (verdict.unjudged) return describe(*verdict.unjudged, recorded.outline());
  if (verdict.tally.output_judged() > 0) return "";
  return longest_of(recorded.arrangement().lengths.q) == 0
             ? "there is no row to judge, because every request's length is 0"
             : "there is no row to judge, because the mask leaves no row a key (--mask-true, --masked-rows)";
}

/// Losing one of N keys with ordinary values moves a row by about 1 / sqrt(N) of its size. In long rows that
/// is no more than rounding to 16 bits does, so the statistical test cannot be relied on to see it.
bool hides_one_lost_key(const oracle::Problem& problem) {
  constexpr std::int64_t kLongRow = 8192;
  if (problem.semantics.out_dtype == Dtype::fp32) return false;
  return std::ranges::any_of(problem.rows, [&](const oracle::RowRange& range) {
    const auto keys =
        oracle::visible(problem.semantics.options, problem.requests[range.request], range.end - 1);
    return keys.size() > kLongRow;
  });
}

Judged judge_output(Recording& recorded, std::size_t index, const Rows& rows, const Judging& judging) {
  const Stopwatch watch;
  const RecordedOutput& output = recorded.outputs()[index];
  const oracle::Problem problem{output.semantics, recorded.requests(), rows};
  const Verdict verdict = verdict_of(problem, output, judging.method);
  Judged judged{.result = {.tally = verdict.tally, .remarks = recorded.notes()}};
  SubjectResult& result = judged.result;
  result.remarks.insert(result.remarks.end(), output.notes.begin(), output.notes.end());
  result.tally.not_judged +=
      recorded.masked_rows() * output.semantics.heads.q * output.semantics.heads.v_size;
  count_features(recorded, problem, !verdict.mismatch, result);
  Finding finding{.property = "matches-oracle", .recorded_call = recorded.describe(output)};
  if (!output.wrong_type.empty()) {
    finding.failure = {Fault::wrong_output, 0, output.wrong_type};
    result.findings.push_back(finding);
  } else if (!verdict.mismatch) {
    result.trouble = result.why_unjudged = why_no_pass(recorded, verdict);
    result.unjudged = result.trouble.empty() ? 0 : 1;
  } else if (result.trouble = excuse_for(recorded, index, judging); result.trouble.empty()) {
    finding.failure = {fault_of(*verdict.mismatch), 0,
                       describe(*verdict.mismatch, recorded.outline(), false)};
    finding.explanation = oracle::explain(
        {problem, output.views, recorded.other_inputs(), recorded.page_size(), recorded.has_tree()},
        judging.method.threads);
    suggest_convention(*finding.explanation, result.remarks);
    result.findings.push_back(finding);
  }
  result.failed = std::ssize(result.findings);
  result.passed = result.findings.empty() && result.trouble.empty() ? 1 : 0;
  if (result.trouble.empty()) result.scope.tested.add({attention::sizes_of(recorded.outline())});
  if (!judging.is_exported) {
    if (result.findings.empty())
      result.remarks.insert(result.remarks.begin(), "read as " + finding.recorded_call);
    if (index > 0) {
      const RecordedOutput& first = recorded.outputs().front();
      result.remarks.push_back(fmt::format("differs from {} by up to {:.3g}", first.name,
                                           largest_difference(first, output, rows)));
    }
    if (result.passed > 0 && hides_one_lost_key(problem)) {
      result.remarks.emplace_back(
          "in rows this long, losing a single key with ordinary values can change the output less than "
          "rounding "
          "does; `attnfuzz export` writes inputs that show it");
    }
  }
  result.seconds = watch.seconds();
  return judged;
}

/// A pass on `out` must not hide a wrong out_triton beside it. Such an array may also be something else, so
/// it is no fault. The result is empty if every such array is right too.
std::string doubt_about_other_outputs(const RecordedCall& call, const std::string& judged,
                                      const Judging& judging) {
  const Array* out = call.archive.find(judged);
  for (const Array& array : call.archive.arrays) {
    if (out == nullptr || &array == out || array.shape != out->shape || !may_name_output(array.name))
      continue;
    Flags flags = call.flags;
    flags.outputs = {array.name};
    flags.lses = {"none"};
    std::string reason = "it is wrong";
    try {
      const Recording other = Recording::read(call.archive, flags);
      const RecordedOutput& output = other.outputs().front();
      const Rows rows = rows_to_judge(other, judging);
      if (!verdict_of({output.semantics, other.requests(), rows}, output, judging.method).mismatch) continue;
    } catch (const Error&) {
      reason = "it cannot be judged as one";
    }
    return fmt::format(
        "{0} is right, but {1} may be an output too, and {2}; give --output {0},{1} or --ignore {1}", judged,
        array.name, reason);
  }
  return "";
}

}  // namespace

std::vector<Judged> judge_call(const RecordedCall& call, const Judging& judging) {
  if (is_merge(call.archive, call.flags)) return judge_merges(call, judging);
  Recording recorded = Recording::read(call.archive, call.flags);
  const Rows rows = rows_to_judge(recorded, judging);
  const double work = recorded.work(rows);
  if (work > kMostWork)
    throw Error(fmt::format(
        "takes {:.1e} multiply-adds, past the limit of 2^50; give --rows 1000 to judge a sample", work));
  judging.announce(work);
  std::vector<Judged> all;
  for (std::size_t i = 0; i < recorded.outputs().size(); ++i) {
    Judged& judged = all.emplace_back(judge_output(recorded, i, rows, judging));
    if (!call.flags.outputs.empty()) judged.output = recorded.outputs()[i].name;
    if (call.flags.outputs.empty() && call.flags.tensors.empty() && judged.result.passed > 0) {
      judged.result.trouble = doubt_about_other_outputs(call, recorded.outputs()[i].name, judging);
      judged.result.passed = judged.result.trouble.empty() ? 1 : 0;
    }
    judged.work = work;
    judged.result.sampled = work < recorded.work(recorded.rows()) ? 1 : 0;
  }
  return all;
}

}  // namespace attnfuzz::recording
