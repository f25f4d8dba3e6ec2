#include "problem/planner/case.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "support/error.hpp"
#include "support/members.hpp"
#include "support/words.hpp"

namespace attnfuzz::planner {
namespace {

/// The path is formatted only after a failure, because a batch can have a million requests.
void check_request(const SplitRequest& request, bool reorder, std::size_t index) try {
  check_range("", "scheduled", request.scheduled, 0, kSplitLength);
  check_range("", "computed", request.computed, 0, kSplitLength);
  // Engines add padding only after they have reordered the batch.
  if (reorder && request.scheduled == 0 && request.computed != 0)
    refuse("computed", "must be 0 in a padding request of a batch that is yet to be reordered");
  check_range("", "prompt", request.prompt, 0, kSplitLength);
} catch (const Error& error) {
  throw Error(fmt::format("split.requests[{}].{}", index, error.what()));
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
  check_range("split", ".threshold", c.threshold, 1, kSplitLength);
  check_count("split.requests", c.requests.size(), kSplitRequests, "entries");
  for (std::size_t i = 0; i < c.requests.size(); ++i) check_request(c.requests[i], c.reorder, i);
  const std::int64_t real = c.real_tokens();
  if (real > kSplitTokens)
    refuse("split.requests", fmt::format("schedule {} tokens, past the limit of {}", real, kSplitTokens));
  check_range("split", ".padding_tokens", c.padding_tokens, 0, kSplitTokens - real);
  check_count("split.cuts", c.cuts.size(), kSplitCuts, "entries");
  const std::int64_t tokens = real + c.padding_tokens;
  for (std::size_t i = 0; i < c.cuts.size(); ++i) {
    const int before = i == 0 ? 0 : c.cuts[i - 1];
    if (c.cuts[i] > before && c.cuts[i] < tokens) continue;
    refuse(fmt::format("split.cuts[{}]", i),
           fmt::format("is {}, but must be above {} and below the batch's {}", c.cuts[i], before,
                       counted(tokens, "token")));
  }
}

bool is_valid(const Case& c) {
  return succeeds([&] { validate(c); });
}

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
