#include "recording/operations.hpp"

#include "recording/delta/names.hpp"

namespace attnfuzz::recording {
namespace {

/// Attention comes last and takes every other call, so that its reader can say what the file lacks.
constexpr std::array kOperationReaders{&kDeltaReader, &kMergeReader, &kBackwardReader, &kAttentionReader};

}  // namespace

std::vector<OwnFlags> own_flags() {
  constexpr std::array kRoles = names(DeltaRole{});
  return {{"the delta rule", {kRoles.begin(), kRoles.end()}, delta_settings()}};
}

std::vector<Judged> judge_call(const RecordedCall& call, const Judging& judging) {
  const auto recognises = [&](auto* row) { return row->recognises(call.archive, call.flags); };
  std::vector<Judged> all = (*std::ranges::find_if(kOperationReaders, recognises))->judge(call, judging);
  for (Judged& judged : all) {
    if (call.flags.outputs.empty()) judged.output.clear();
  }
  return all;
}

void Assessment::suggest_flags(const std::string& flags) {
  remarks.push_back("if the kernel follows that convention on purpose, give " + flags);
}

SubjectResult Assessment::result(const Judging& judging, double seconds) const {
  SubjectResult summary{.tally = tally, .why_unjudged = why_unjudged, .remarks = remarks, .seconds = seconds};
  summary.trouble = why_unjudged + ambiguity;
  summary.unjudged = why_unjudged.empty() ? 0 : 1;
  if (summary.trouble.empty()) summary.scope.tested = tested;
  if (finding) {
    summary.failed = 1;
    summary.findings.emplace_back(*finding).recorded_call = call;
    return summary;
  }
  summary.passed = summary.trouble.empty() ? 1 : 0;
  if (!judging.is_exported) summary.remarks.insert(summary.remarks.begin(), "read as " + call);
  return summary;
}

bool starts_call(const std::string& path) {
  return std::ranges::any_of(kOperationReaders, [&](auto* row) { return row->is_key_input(leaf_of(path)); });
}

bool is_operation_tensor(std::string_view name) {
  return std::ranges::any_of(kOperationReaders, [&](auto* row) { return row->knows_name(name); });
}

}  // namespace attnfuzz::recording
