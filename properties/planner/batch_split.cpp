#include <algorithm>

#include "properties/planner/draw.hpp"

namespace attnfuzz::planner {
namespace {

/// Adds a long run of equal decodes, as in real serving, just past a count where a planner may switch paths.
void add_many_decodes(Choices& choices, Case& c) {
  const int edge = 16 << choices.between(0, 7);
  const int count = edge + choices.between(1, 3);
  const int rows = choices.one_in(2) ? 1 : std::min(c.threshold, 8);
  const int before = c.reorder ? choices.between(0, static_cast<int>(c.requests.size())) : 0;
  c.requests.insert(c.requests.begin() + before, count, {.scheduled = rows, .computed = 20, .prompt = 12});
}

Case draw_batch_split(Choices& choices, const Contract& contract, Size /*largest*/) {
  Case c = draw_split(choices);
  if (choices.one_in(5)) {
    Case longer = c;
    add_many_decodes(choices, longer);
    if (is_valid(longer)) c = std::move(longer);
  }
  for (const Feature feature : (kPlannerFeatures - contract.features).members())
    remove_feature(c, feature, contract);
  return c;
}

}  // namespace

std::vector<Property> properties_of(Operation /*operation*/) {
  return {PropertyOf<Operation>{"batch-split",
                                "a planner's order, decode part and micro-batches follow the rules",
                                1,
                                {},
                                draw_batch_split}};
}

void remove_feature(Case& c, Feature feature, const Contract& /*contract*/) {
  if (feature == Feature::reorder) c.reorder = false;
  if (feature == Feature::uniform) c.uniform = false;
  if (feature == Feature::prompt_phase) c.short_extends_as_decodes = true;
  if (feature == Feature::micro_batches) c.cuts.clear();
  if (feature != Feature::padding) return;
  c.padding_tokens = 0;
  std::erase_if(c.requests, [](const SplitRequest& request) { return request.scheduled == 0; });
  if (c.requests.empty()) c.requests.push_back({1, 0, 1});
  std::erase_if(c.cuts, [tokens = c.real_tokens()](int cut) { return cut >= tokens; });
}

/// Encodes how the first few neighbouring requests compare with the threshold, their prompts and each other.
Traits own_traits(const Case& c) {
  const auto kind_of = [&](const SplitRequest& request) {
    const int length = request.scheduled == 0 ? 0 : 2 + std::clamp(request.scheduled - c.threshold, -1, 1);
    return 3 * length + (request.computed == 0 ? 0 : request.computed < request.prompt ? 1 : 2);
  };
  Traits traits{std::min<std::size_t>(c.cuts.size(), 2)};
  for (std::size_t i = 1; i < std::min<std::size_t>(c.requests.size(), 4); ++i) {
    const SplitRequest& before = c.requests[i - 1];
    const int step = before.scheduled == c.requests[i].scheduled ? 1 : 2;
    traits.push_back((16 * step + kind_of(before)) * 16 + kind_of(c.requests[i]));
  }
  return traits;
}

}  // namespace attnfuzz::planner
