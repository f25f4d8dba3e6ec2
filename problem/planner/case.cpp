#include "problem/planner/case.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "support/error.hpp"
#include "support/members.hpp"
#include "support/words.hpp"

namespace attnfuzz::planner {
namespace {

/// The field and what is wrong with it.
using Complaint = std::optional<std::string>;

Complaint out_of_range(const char* field, std::int64_t value, std::int64_t low, std::int64_t high) {
  if (value >= low && value <= high) return {};
  return fmt::format("{}: is {}, but must be from {} to {}", field, value, low, high);
}

Complaint check_request(const SplitRequest& request, bool reorder) {
  if (auto wrong = out_of_range("scheduled", request.scheduled, 0, kSplitLength)) return wrong;
  if (auto wrong = out_of_range("computed", request.computed, 0, kSplitLength)) return wrong;
  // Engines pad after they reorder.
  if (reorder && request.scheduled == 0 && request.computed != 0)
    return "computed: must be 0 in a padding request of a batch that is yet to be reordered";
  return out_of_range("prompt", request.prompt, 0, kSplitLength);
}

Complaint check_cuts(const std::vector<int>& cuts, std::int64_t tokens) {
  if (cuts.size() > kSplitCuts) return fmt::format("cuts: has more than the limit of {} entries", kSplitCuts);
  for (std::size_t i = 0; i < cuts.size(); ++i) {
    const int before = i == 0 ? 0 : cuts[i - 1];
    if (cuts[i] > before && cuts[i] < tokens) continue;
    return fmt::format("cuts[{}]: is {}, but must be above {} and below the batch's {}", i, cuts[i], before,
                       counted(tokens, "token"));
  }
  return {};
}

Complaint check(const Case& c) {
  if (auto wrong = out_of_range("threshold", c.threshold, 1, kSplitLength)) return wrong;
  if (c.requests.size() > kSplitRequests)
    return fmt::format("requests: has more than the limit of {} entries", kSplitRequests);
  for (std::size_t i = 0; i < c.requests.size(); ++i) {
    if (auto wrong = check_request(c.requests[i], c.reorder))
      return fmt::format("requests[{}].{}", i, *wrong);
  }
  const std::int64_t real = c.real_tokens();
  if (real > kSplitTokens)
    return fmt::format("requests: schedule {} tokens, past the limit of {}", real, kSplitTokens);
  if (auto wrong = out_of_range("padding_tokens", c.padding_tokens, 0, kSplitTokens - real)) return wrong;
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

std::int64_t Case::real_tokens() const {
  std::int64_t tokens = 0;
  for (const SplitRequest& request : requests) tokens += request.scheduled;
  return tokens;
}

void validate(const Case& c) {
  if (const Complaint wrong = check(c)) throw Error("split." + *wrong);
}

bool is_valid(const Case& c) { return !check(c); }

std::vector<std::string> describe(const Case& c) {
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
  return {text};
}

Features features_used(const Case& c) {
  const auto is_padding = [](const SplitRequest& request) { return request.scheduled == 0; };
  Features used{Feature::planner};
  used.set(Feature::reorder, c.reorder);
  used.set(Feature::uniform, c.uniform);
  used.set(Feature::prompt_phase, !c.short_extends_as_decodes);
  used.set(Feature::padding, c.padding_tokens > 0 || c.requests.empty() ||
                                 std::any_of(c.requests.begin(), c.requests.end(), is_padding));
  used.set(Feature::micro_batches, !c.cuts.empty());
  return used;
}

void members(Members& m, SplitRequest& request) {
  m.required("scheduled", request.scheduled);
  m.stated("computed", request.computed);
  // By default, a request with context has finished its prompt, and one without context brings all of it.
  if (m.source() != nullptr) request.prompt = request.computed > 0 ? request.computed : request.scheduled;
  m.stated("prompt", request.prompt);
}

void members(Members& root, Case& c) {
  root.nested("split", [&](Members& m) {
    m.required("threshold", c.threshold);
    m("uniform", c.uniform);
    m("short_extends_as_decodes", c.short_extends_as_decodes, true);
    m("reorder", c.reorder);
    m.required("requests", c.requests);
    m("padding_tokens", c.padding_tokens);
    m("cuts", c.cuts);
  });
}

void members(Members& m, Contract& contract) {
  Features claimed{Feature::planner};
  Features without = kPlannerFeatures - contract.features;
  m.required("features", claimed);
  m("without", without);
  if (m.source() == nullptr) return;
  if (without.has(Feature::planner)) m.source()->at("without").refuse("contradicts \"features\" on planner");
  contract.features = kPlannerFeatures - without;
}

Violation violation(const Contract& contract, const Case& c) {
  return feature_violation(contract, kPlannerFeatures, {}, features_used(c) - contract.features);
}

Exclusions exclusions_of(const Contract& /*stated*/, const Contract& found) {
  Exclusions excluded;
  excluded.add_basic_limits(found, kPlannerFeatures);
  return excluded;
}

}  // namespace attnfuzz::planner
