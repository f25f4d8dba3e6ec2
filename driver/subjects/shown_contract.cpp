#include "driver/subjects/shown_contract.hpp"

#include <fmt/core.h>

#include "properties/operations.hpp"
#include "report/text.hpp"

namespace attnfuzz::driver {

Contract shown_contract(const Options& options, const FoundSubjects& found, const Subject& subject) {
  const auto why = found.cannot_run.find(subject.label);
  if (why == found.cannot_run.end()) return probe_contract(subject, worker_settings(options));
  if (!subject.contract->unstated.empty()) {
    fmt::print(stderr, "attnfuzz: {}. So this is only the stated contract: probing could not find its {}\n",
               report::printable(why->second), subject.contract->unstated.text());
  }
  return subject.contract;
}

}  // namespace attnfuzz::driver
