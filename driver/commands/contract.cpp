#include <fmt/core.h>

#include "driver/subjects/shown_contract.hpp"
#include "support/error.hpp"

namespace attnfuzz::driver {

int contract(const Options& options) {
  const FoundSubjects found = find_subjects(options, Use::describe);
  const std::vector<Subject>& subjects = found.subjects;
  if (subjects.size() != 1)
    throw Error(fmt::format("{} holds several subjects; name one, such as {}", options.subjects.front(),
                            subjects.front().label));
  fmt::print("{}", contract_text(shown_contract(options, found, subjects.front())));
  return 0;
}

}  // namespace attnfuzz::driver
