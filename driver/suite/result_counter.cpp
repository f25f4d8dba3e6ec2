#include "driver/suite/result_counter.hpp"

#include <algorithm>

#include "harness/worker/interrupt.hpp"
#include "properties/case_source.hpp"
#include "support/error.hpp"

namespace attnfuzz {

ResultCounter::ResultCounter(SubjectResult& result, std::span<const KnownFailure> known)
    : result_(result), known_(known) {
  for (std::size_t i = result.known.size(); i < known.size(); ++i) result.known.push_back({known[i].reason});
}

PropertyCount& ResultCounter::count_of(const std::string& property) {
  std::vector<PropertyCount>& counts = result_.properties;
  const auto found = std::ranges::find(counts, property, &PropertyCount::name);
  if (found != counts.end()) return *found;
  // The memory property, which every case checks, stays last in the table.
  const bool before_last = !counts.empty() && counts.back().name == kMemoryProperty;
  return *counts.insert(counts.end() - (before_last ? 1 : 0), {property});
}

bool ResultCounter::record(const Case& c, const Outcome& outcome, const std::string& property) {
  if (outcome.skipped) {
    ++result_.too_large;
    return false;
  }
  result_.warm_ups += outcome.warm_ups;
  bool excused = false;
  bool excusable = false;
  for (std::size_t i = 0; i < known_.size(); ++i) {
    const bool excuses = outcome.failure && known_[i].excuses(c, *outcome.failure);
    const bool matches = known_[i].when.holds_for(c);
    result_.known[i].matched += matches ? 1 : 0;
    result_.known[i].failed += excuses ? 1 : 0;
    excused = excused || excuses;
    // A known failure that lists only other kinds of fault would not excuse a wrong output.
    excusable =
        excusable || (matches && (known_[i].faults.empty() || known_[i].faults.has(Fault::wrong_output)));
  }
  result_.excusable += excusable ? 1 : 0;
  if (excused) {
    ++result_.excused;
    return false;
  }
  PropertyCount& own = count_of(property);
  ++own.cases;
  own.failed += outcome.failure ? 1 : 0;
  own.compared_bitwise += outcome.compared_calls > 0 ? 1 : 0;
  const bool memory_fault =
      outcome.failed_with(Fault::changed_input) || outcome.failed_with(Fault::stray_write);
  if (memory_fault || !outcome.failure || outcome.tally.judged + outcome.tally.not_judged > 0) {
    PropertyCount& memory = count_of(kMemoryProperty);
    ++memory.cases;
    memory.failed += memory_fault ? 1 : 0;
  }

  result_.sampled += outcome.sampled ? 1 : 0;
  result_.unlike_vllm += outcome.unlike_vllm ? 1 : 0;
  Tally tally = outcome.tally;
  // A wrong output has some elements just inside their bounds by chance, so its worst ratio means nothing.
  if (outcome.failure) tally.worst_ratio = 0;
  result_.tally += tally;
  if (!outcome.failure && !outcome.unjudged.empty()) {
    ++result_.unjudged;
    keep_reason_for_unjudged(result_, outcome.unjudged);
    return false;
  }
  ++(outcome.failure ? result_.failed : result_.passed);
  if (outcome.tally.output_judged() > 0) result_.scope.tested.add(sizes_of(c));
  if (outcome.tally.output_judged() > 0 || outcome.failure)
    result_.scope.coverage.seen.set_all(
        items_of(c, Features::where([&](Feature one) { return result_.features.contains(one); })));
  if (outcome.failure) return true;
  for (const Feature feature : outcome.exercised.members()) ++result_.features[feature];
  return false;
}

Excuse ResultCounter::excuse() const {
  return [known = known_](const Case& c, const Failure& failure) {
    return std::ranges::any_of(known, [&](const KnownFailure& one) { return one.excuses(c, failure); });
  };
}

void keep_reason_for_unjudged(SubjectResult& result, const std::string& reason) {
  if (!reason.empty() && (result.why_unjudged.empty() || reason < result.why_unjudged))
    result.why_unjudged = reason;
}

void catch_errors(SubjectResult& result, const std::function<void()>& body) {
  try {
    body();
    if (interrupted()) result.trouble = interrupt_reason();
  } catch (const Interrupted&) {
    result.trouble = interrupt_reason();
  } catch (const Error& error) {
    result.trouble = error.what();
  }
}

}  // namespace attnfuzz
