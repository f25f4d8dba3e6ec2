#include <fmt/core.h>

#include "driver/subjects/find_subjects.hpp"
#include "properties/operations.hpp"
#include "support/error.hpp"

namespace attnfuzz::driver {

int contract(const Options& options) {
  const std::vector<Subject> subjects = find_subjects(options).subjects;
  if (subjects.size() != 1)
    throw Error(fmt::format("{} holds several subjects; name one, such as {}", options.subjects.front(),
                            subjects.front().label));
  fmt::print("{}", contract_text(probe_contract(subjects.front(), worker_settings(options))));
  return 0;
}

}  // namespace attnfuzz::driver
