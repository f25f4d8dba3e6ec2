#include <fmt/core.h>

#include "cli/find_subjects.hpp"
#include "problem/error.hpp"
#include "properties/probe.hpp"

namespace attnfuzz::cli {

int contract(const Options& options) {
  const std::vector<Subject> subjects = find_subjects(options).subjects;
  if (subjects.size() != 1)
    throw Error(fmt::format("{} holds several subjects; name one, such as {}", options.subjects.front(),
                            subjects.front().label));
  fmt::print("{}", contract_text(probe_contract(subjects.front(), worker_settings(options))));
  return 0;
}

}  // namespace attnfuzz::cli
