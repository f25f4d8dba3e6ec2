#include "problem/backward/case.hpp"

#include <fmt/format.h>

#include "problem/attention/validate.hpp"
#include "support/error.hpp"
#include "support/members.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::backward {

void members(Members& m, Case& c) {
  // A single pass is an object, and several are a list.
  const auto read = [&](const Field& field) {
    if (!field.is_array()) return Members::read_value(field, c.calls.emplace_back());
    check_count(field.path(), field.size(), limits::kCalls, "passes");
    Members::read_value(field, c.calls);
  };
  m.custom("backward", read, [&] {
    return c.calls.size() == 1 ? Members::json_value(c.calls.front()) : Members::json_value(c.calls);
  });
}

void validate(const Case& c) {
  check_range("backward", ": the number of passes", std::ssize(c.calls), 1, limits::kCalls);
  for (std::size_t i = 0; i < c.calls.size(); ++i)
    validate(c.calls[i], c.calls.size() == 1 ? "backward" : fmt::format("backward[{}]", i));
}

Features features_used(const Case& c) {
  Features used;
  for (const Pass& pass : c.calls) used = used | features_used(pass);
  return used;
}

std::int64_t work_of(const Case& c) {
  std::int64_t work = 0;
  for (const Pass& pass : c.calls) work = saturating_sum(work, work_of(pass));
  return work;
}

std::vector<CallSizes> sizes_of(const Case& c) {
  std::vector<CallSizes> all(c.calls.size());
  std::ranges::transform(c.calls, all.begin(),
                         [](const Pass& pass) { return attention::sizes_of(pass.call); });
  return all;
}

std::vector<std::string> describe(const Case& c) {
  std::vector<std::string> lines(c.calls.size());
  std::ranges::transform(c.calls, lines.begin(), [](const Pass& pass) { return describe(pass); });
  return lines;
}

std::vector<Configuration> configurations_in(const Case& c) {
  std::vector<Configuration> all;
  for (const Pass& pass : c.calls) {
    Configuration& numbers = all.emplace_back(attention::configuration_of(pass.call));
    for (const bool flag : {pass.with_dlse, pass.with_dmask, pass.deterministic})
      numbers.push_back(flag ? 1 : 0);
  }
  return all;
}

attention::Case forward_of(const Case& c) {
  attention::Case forward;
  for (const Pass& pass : c.calls) forward.calls.push_back(pass.call);
  return forward;
}

}  // namespace attnfuzz::backward
