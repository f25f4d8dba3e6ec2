#include "problem/planner/case.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "problem/attention/describe.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

/// The field and what is wrong with it.
using Complaint = std::optional<std::string>;

Complaint out_of_range(const char* field, std::int64_t value, std::int64_t low, std::int64_t high) {
  if (value >= low && value <= high) return {};
  return fmt::format("{}: is {}, but must be from {} to {}", field, value, low, high);
}

Complaint check_request(const SplitRequest& request, bool reorder) {
  if (auto wrong = out_of_range("scheduled", request.scheduled, 0, limits::kSplitLength)) return wrong;
  if (auto wrong = out_of_range("computed", request.computed, 0, limits::kSplitLength)) return wrong;
  if (reorder && request.scheduled == 0 && request.computed != 0)
    return "computed: must be 0 in a padding request of a batch that is yet to be reordered";
  return out_of_range("prompt", request.prompt, 0, limits::kSplitLength);
}

Complaint check_cuts(const std::vector<int>& cuts, std::int64_t tokens) {
  if (cuts.size() > limits::kSplitCuts)
    return fmt::format("cuts: has more than the limit of {} entries", limits::kSplitCuts);
  for (std::size_t i = 0; i < cuts.size(); ++i) {
    const int before = i == 0 ? 0 : cuts[i - 1];
    if (cuts[i] > before && cuts[i] < tokens) continue;
    return fmt::format("cuts[{}]: is {}, but must be above {} and below the batch's {}", i, cuts[i], before,
                       counted(tokens, "token"));
  }
  return {};
}

Complaint check(const SplitCase& c) {
  if (auto wrong = out_of_range("threshold", c.threshold, 1, limits::kSplitLength)) return wrong;
  if (c.requests.size() > limits::kSplitRequests)
    return fmt::format("requests: has more than the limit of {} entries", limits::kSplitRequests);
  for (std::size_t i = 0; i < c.requests.size(); ++i) {
    if (auto wrong = check_request(c.requests[i], c.reorder))
      return fmt::format("requests[{}].{}", i, *wrong);
  }
  const std::int64_t real = c.real_tokens();
  if (real > limits::kSplitTokens)
    return fmt::format("requests: schedule {} tokens, past the limit of {}", real, limits::kSplitTokens);
  if (auto wrong = out_of_range("padding_tokens", c.padding_tokens, 0, limits::kSplitTokens - real))
    return wrong;
  return check_cuts(c.cuts, real + c.padding_tokens);
}

template <class T, class Number>
std::string listed(const std::vector<T>& items, Number number) {
  constexpr std::size_t kShown = 8;
  std::string text = "[";
  for (std::size_t i = 0; i < std::min(items.size(), kShown); ++i)
    text += fmt::format("{}{}", i == 0 ? "" : ", ", number(items[i]));
  return text + (items.size() > kShown ? ", ...]" : "]");
}

}  // namespace

std::int64_t SplitCase::real_tokens() const {
  std::int64_t tokens = 0;
  for (const SplitRequest& request : requests) tokens += request.scheduled;
  return tokens;
}

void validate(const SplitCase& c, const std::string& path) {
  if (const Complaint wrong = check(c)) throw Error(path + (path.empty() ? "" : ".") + *wrong);
}

bool is_valid(const SplitCase& c) { return !check(c); }

std::string describe(const SplitCase& c) {
  std::string text = counted(std::ssize(c.requests), "request");
  if (!c.requests.empty()) {
    text += ", scheduled " + listed(c.requests, [](const SplitRequest& r) { return r.scheduled; });
    text += ", computed " + listed(c.requests, [](const SplitRequest& r) { return r.computed; });
    text += ", prompt " + listed(c.requests, [](const SplitRequest& r) { return r.prompt; });
  }
  text += fmt::format(", threshold {}", c.threshold);
  if (c.uniform) text += ", uniform";
  if (!c.short_extends_as_decodes) text += ", short extends as prefills";
  if (c.reorder) text += ", to reorder";
  if (c.padding_tokens != 0) text += ", " + counted(c.padding_tokens, "padding token");
  if (!c.cuts.empty()) text += ", cut at " + listed(c.cuts, [](int cut) { return cut; });
  return text;
}

}  // namespace attnfuzz
