// Judges a recorded call of attention.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "oracle/attention/exercised.hpp"
#include "oracle/attention/geometry.hpp"
#include "problem/attention/case.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/option_features.hpp"
#include "recording/attention/doubts.hpp"
#include "recording/attention/suspects.hpp"
#include "recording/operations.hpp"
#include "recording/unknown.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz::recording {
namespace {

using Rows = std::vector<oracle::RowRange>;

/// The oracle would take days for more multiply-adds than this.
constexpr double kMostWork = 0x1p50;

/// Returns the flag that makes a departure from the definition expected, or an empty string if there is none.
std::string flag_allowing(const Departure& departure) {
  if (departure.name == "top_left") return "--alignment top_left";
  if (departure.name == "lse_base_2") return "--lse-base 2";
  for (const std::string shift : names(AlibiShift{})) {
    if (departure.name == "lse_shift_" + shift) return "--alibi-shift " + shift;
  }
  return "";
}

/// Lower-precision steps that well-known kernels take.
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

void suggest_convention(const Explanation& explanation, Assessment& found) {
  Notes& remarks = found.remarks;
  const std::size_t before = remarks.size();
  for (const auto& [step, kernels] : kKnownSteps) {
    const auto is_it = [name = name_of(step)](const Cause& cause) {
      return cause.departures.size() == 1 && cause.departures.front().name == name;
    };
    if (std::ranges::any_of(explanation.consistent_with, is_it))
      add_note(remarks, "{}; if your kernel does the same, give --arithmetic {}", kernels, name_of(step));
  }
  if (remarks.size() == before && !explanation.consistent_with.empty())
    remarks.emplace_back("if the kernel uses lower precision on purpose, --arithmetic declares that");
  if (explanation.causes.empty()) return;
  std::vector<std::string> flags;
  std::ranges::transform(explanation.causes.front().departures, std::back_inserter(flags), flag_allowing);
  if (std::ranges::count(flags, "") == 0) found.suggest_flags(fmt::format("{}", fmt::join(flags, " ")));
}

Verdict verdict_on_views(const oracle::Problem& problem, const RecordedOutput& output,
                         const oracle::Method& method) {
  // Below 2^34 multiply-adds, the CPU finishes before CUDA initialises.
  constexpr double kWorthStartingTheGpu = 0x1p34;
  if (method.precision == oracle::Precision::fp64 && oracle::pays_on_gpu(problem, kWorthStartingTheGpu)) {
    try {
      return oracle::judge(problem, output.views, {oracle::Precision::gpu, method.threads});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): there is no GPU, or no room on it.
    }
  }
  return oracle::judge(problem, output.views, method);
}

Verdict verdict_of(const oracle::Problem& problem, const RecordedOutput& output,
                   const oracle::Method& method) {
  Verdict verdict = verdict_on_views(problem, output, method);
  if (output.statistics.empty()) return verdict;
  const Verdict statistics = oracle::judge_key_statistics(problem, output.statistics, method);
  verdict.tally += statistics.tally;
  if (!verdict.mismatch) verdict.mismatch = statistics.mismatch;
  return verdict;
}

Rows rows_to_judge(const Recording& recorded, const Judging& judging) {
  return judging.rows ? recorded.some_rows(*judging.rows) : recorded.rows();
}

bool matches(const Recording& recorded, std::size_t index, const Judging& judging) {
  const RecordedOutput& output = recorded.outputs()[index];
  const Rows rows = rows_to_judge(recorded, judging);
  return recorded.wrong_cache().empty() &&
         !verdict_of({output.semantics, recorded.requests(), rows}, output, judging.method).mismatch;
}

/// Returns why a mismatching output may be right, or an empty string if no interpretation makes it right.
std::string excuse_for(const Recording& recorded, std::size_t index, const Judging& judging) {
  for (Doubt& doubt : doubts_about(recorded, recorded.outputs()[index])) {
    try {
      if (matches({std::move(doubt.call), std::move(doubt.settings), judging.rows}, index, judging))
        return "the output is wrong under the default assumptions, but it is right if " + doubt.condition;
    } catch (const Error&) {
      // Lists and new keys may be invalid under another interpretation, which then excuses nothing.
      if (!recorded.given().lists && !recorded.given().appended) throw;
    }
  }
  return "";
}

/// Returns why too little was judged for a pass, or an empty string if enough was.
std::string why_no_pass(const Recording& recorded, const Verdict& verdict) {
  if (verdict.unjudged && recorded.judges_masked_rows()) {
    return "the mask hides every key of many rows, and most of a request could not be judged; to leave those "
           "rows out, give --masked-rows skip";
  }
  if (verdict.unjudged && !recorded.given().lists) return describe(*verdict.unjudged, recorded.outline());
  // Each row of a sparse call is a request to the oracle, and a few unjudged rows still leave evidence.
  if (const Tally& tally = verdict.tally;
      verdict.unjudged && tally.output_judged() <= tally.output_not_judged())
    return describe(*verdict.unjudged, Call{});
  if (verdict.tally.output_judged() > 0) return "";
  return longest_of(recorded.arrangement().lengths.q) == 0
             ? "there is no row to judge, because every request's length is 0"
             : "there is no row to judge, because the mask hides every key of every row (--mask-true, "
               "--masked-rows)";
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

/// Returns the mistakes with lists, scales or rotary under which the output would be right.
std::vector<Cause> causes_in_stages(const Recording& recorded, std::size_t index, const Judging& judging) {
  std::vector<Cause> causes;
  for (Arrangement& suspect : suspects_in(recorded.given())) {
    const NamedMistake& mistake = *suspect.mistake;
    try {
      if (matches({std::move(suspect), recorded.settings(), judging.rows}, index, judging))
        causes.push_back({{{mistake.name}}, mistake.text});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the call cannot be read with that mistake.
    }
  }
  return causes;
}

void add_explanation(Recording& recorded, const oracle::Problem& problem, std::size_t index,
                     const Judging& judging, Assessment& found) {
  const RecordedOutput& output = recorded.outputs()[index];
  const Arrangement& call = recorded.arrangement();
  const int page_size = call.paged && !call.lists ? std::min<std::int64_t>(call.k.token.size, INT32_MAX) : 0;
  Explanation explanation =
      oracle::explain({problem, output.views, recorded.other_inputs(), page_size, call.tree.has_value()},
                      judging.method.threads);
  explanation.prefer(causes_in_stages(recorded, index, judging));
  found.finding.value().explanation = explanation;
  suggest_convention(explanation, found);
  if (call.lists) {
    found.remarks.emplace_back(
        "in the explanation, each row counts as a request of its own, whose keys are those of its list");
  }
}

SubjectResult judge_output(Recording& recorded, std::size_t index, const Rows& rows, const Judging& judging) {
  const Stopwatch watch;
  const RecordedOutput& output = recorded.outputs()[index];
  const oracle::Problem problem{output.semantics, recorded.requests(), rows};
  const Verdict verdict = verdict_of(problem, output, judging.method);
  Assessment found{.call = recorded.describe(output), .tally = verdict.tally, .remarks = recorded.notes()};
  found.tested.add({attention::sizes_of(recorded.outline())});
  found.remarks.insert(found.remarks.end(), output.notes.begin(), output.notes.end());
  found.tally.not_judged += recorded.masked_rows() * output.semantics.heads.q * output.semantics.heads.v_size;
  if (!output.wrong_type.empty()) {
    found.finding = Finding{"matches-oracle", {Fault::wrong_output, 0, output.wrong_type}};
  } else if (!recorded.wrong_cache().empty()) {
    found.ambiguity = excuse_for(recorded, index, judging);
    if (found.ambiguity.empty())
      found.finding = Finding{"matches-oracle", {Fault::wrong_cache, 0, recorded.wrong_cache()}};
  } else if (!verdict.mismatch) {
    found.why_unjudged = why_no_pass(recorded, verdict);
  } else if (found.ambiguity = excuse_for(recorded, index, judging); found.ambiguity.empty()) {
    const std::string detail = recorded.describe(*verdict.mismatch);
    found.finding = Finding{"matches-oracle", {fault_of(*verdict.mismatch), 0, detail}};
    // The search for a cause does not look at the statistics of the keys.
    const Output wrong = verdict.mismatch->output;
    if (wrong == Output::out || (wrong == Output::lse && output.has_lse))
      add_explanation(recorded, problem, index, judging, found);
  }
  const Features used = recorded.math_features();
  const Features gone = features_used(recorded.outline().options) - features_used(problem.semantics.options);
  const Features exercised =
      verdict.mismatch ? Features() : oracle::exercised(problem, used - gone) | recorded.masks_in_lists();
  SubjectResult result = found.result(judging, watch.seconds());
  for (const Feature feature : used.members()) result.features[feature] = exercised.has(feature) ? 1 : 0;
  if (judging.is_exported) return result;
  if (const RecordedOutput& first = recorded.outputs().front(); index > 0)
    add_note(result.remarks, "differs from {} by up to {:.3g}", first.name,
             largest_difference(first, output, rows));
  if (result.passed > 0 && hides_one_lost_key(problem)) {
    result.remarks.emplace_back(
        "in rows this long, losing a single key with ordinary values can change the output less than "
        "rounding does; `attnfuzz export` writes inputs that show it");
  }
  return result;
}

/// A pass on `out` must not hide a wrong array such as out_triton beside it. That array may not be an output
/// at all, so it cannot be a finding. Returns why there is no verdict, or an empty string if all such arrays
/// are right.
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
      if (matches(Recording::read(call.archive, flags, judging.rows), 0, judging)) continue;
    } catch (const Error&) {
      reason = "it cannot be judged as one";
    }
    return fmt::format(
        "{0} is right, but {1} may be an output too, and {2}; give --output {0},{1} or --ignore {1}", judged,
        array.name, reason);
  }
  return "";
}

std::vector<Judged> judge_attention(const RecordedCall& call, const Judging& judging) {
  Recording recorded = Recording::read(call.archive, call.flags, judging.rows);
  const Rows rows = rows_to_judge(recorded, judging);
  const double work = recorded.work(rows);
  if (work > kMostWork)
    reject("takes {:.1e} multiply-adds, past the limit of 2^50; give --rows 1000 to judge a sample", work);
  judging.announce(work);
  std::vector<Judged> all;
  for (std::size_t i = 0; i < recorded.outputs().size(); ++i) {
    const std::string& name = recorded.outputs()[i].name;
    SubjectResult result = judge_output(recorded, i, rows, judging);
    if (call.flags.outputs.empty() && call.flags.tensors.empty() && result.passed > 0) {
      result.trouble = doubt_about_other_outputs(call, name, judging);
      result.passed = result.trouble.empty() ? 1 : 0;
    }
    result.sampled = recorded.lacks_rows() || work < recorded.work(recorded.rows()) ? 1 : 0;
    all.push_back({name, std::move(result), work});
  }
  return all;
}

}  // namespace

const OperationReader kAttentionReader{[](const Archive&, const Flags&) { return true; }, is_query_name,
                                       is_tensor_name, judge_attention};

}  // namespace attnfuzz::recording
