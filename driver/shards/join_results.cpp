#include "driver/shards/join_results.hpp"

#include <algorithm>
#include <map>

#include "driver/suite/result_counter.hpp"
#include "driver/triage/triage.hpp"

namespace attnfuzz {
namespace {

/// Applies Triage's test for a duplicate, using the runs that diagnose() has made. The later finding must
/// need all of the earlier one's features, and pass when any one of them is removed.
bool accounts_for(const Finding& earlier, const Finding& later) {
  return may_explain(earlier.failure.fault, later.failure.fault) && later.needs.has_all(earlier.needs) &&
         !(earlier.needs & later.passes_without).empty() && (earlier.needs & later.fails_without).empty();
}

/// Returns the finding that an unsharded run would have grouped this one with. The rules are Triage's.
Finding* counterpart(std::vector<Finding>& kept, const Finding& finding) {
  const auto first = [&](const std::function<bool(const Finding&)>& matches) -> Finding* {
    for (Finding& earlier : kept) {
      if (earlier.outside_line == finding.outside_line && matches(earlier)) return &earlier;
    }
    return nullptr;
  };
  if (finding.case_index < 0) return nullptr;
  if (!finding.outside_line.empty()) return first([](const Finding&) { return true; });
  if (Finding* found = first([&](const Finding& f) { return is_same_complaint(f.failure, finding.failure); }))
    return found;
  if (Finding* found = first([&](const Finding& f) { return accounts_for(f, finding); })) return found;
  return first([&](const Finding& f) { return is_same_fault(f, finding); });
}

std::vector<Finding> each_fault_once(std::span<const SubjectResult> parts,
                                     std::vector<Finding> SubjectResult::* list) {
  // Use the order of an unsharded run: saved cases, generated cases, and then cases outside the contract.
  std::multimap<std::pair<bool, std::int64_t>, const Finding*> all;
  for (const SubjectResult& part : parts) {
    for (const Finding& finding : part.*list)
      all.emplace(std::pair(!finding.outside_line.empty(), finding.case_index), &finding);
  }
  std::vector<Finding> kept;
  for (const auto& [order, finding] : all) {
    if (Finding* earlier = counterpart(kept, *finding)) {
      earlier->failing_cases += finding->failing_cases;
    } else {
      kept.push_back(*finding);
    }
  }
  return kept;
}

}  // namespace

void add_counts_and_remarks(SubjectResult& sum, const SubjectResult& part) {
  for (const auto count :
       {&SubjectResult::passed, &SubjectResult::failed, &SubjectResult::too_large, &SubjectResult::sampled,
        &SubjectResult::outside, &SubjectResult::unlike_vllm, &SubjectResult::excused,
        &SubjectResult::excusable, &SubjectResult::unjudged, &SubjectResult::meant_for_others,
        &SubjectResult::thinned, &SubjectResult::warm_ups})
    sum.*count += part.*count;
  for (const auto count : {&OutsideCounts::right, &OutsideCounts::refused, &OutsideCounts::failed})
    sum.just_outside.*count += part.just_outside.*count;
  ResultCounter counter(sum, {});
  for (const PropertyCount& count : part.properties) {
    PropertyCount& total = counter.count_of(count.name);
    total.cases += count.cases;
    total.failed += count.failed;
    total.compared_bitwise += count.compared_bitwise;
  }
  for (const auto& [feature, count] : part.features) sum.features[feature] += count;
  for (std::size_t i = 0; i < part.known.size(); ++i) {
    if (i == sum.known.size()) sum.known.push_back({part.known[i].reason});
    sum.known[i].matched += part.known[i].matched;
    sum.known[i].failed += part.known[i].failed;
  }
  sum.tally += part.tally;
  sum.scope.tested.add(part.scope.tested);
  sum.scope.coverage.add(part.scope.coverage);
  sum.cut_off = sum.cut_off | part.cut_off;
  keep_reason_for_unjudged(sum, part.why_unjudged);
  sum.seconds += part.seconds;
  for (const std::string& remark : part.remarks) {
    if (std::ranges::count(sum.remarks, remark) == 0) sum.remarks.push_back(remark);
  }
}

void add_device(SubjectResult& result, const std::string& device) {
  const std::string gap = " + ";
  if (const std::size_t at = device.find(gap); at != std::string::npos) {
    add_device(result, device.substr(0, at));
    add_device(result, device.substr(at + gap.size()));
  } else if (!device.empty() && (gap + result.device + gap).find(gap + device + gap) == std::string::npos) {
    result.device += (result.device.empty() ? "" : gap) + device;
  }
}

SubjectResult join_results(std::span<const SubjectResult> parts) {
  const SubjectResult& first = parts.front();
  SubjectResult sum{
      .subject = first.subject, .contract = first.contract, .probed = first.probed, .scope = first.scope};
  for (const SubjectResult& part : parts) {
    add_device(sum, part.device);
    add_counts_and_remarks(sum, part);
  }
  sum.findings = each_fault_once(parts, &SubjectResult::findings);
  sum.outside_findings = each_fault_once(parts, &SubjectResult::outside_findings);
  return sum;
}

}  // namespace attnfuzz
