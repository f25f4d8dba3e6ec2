#include <algorithm>

#include "properties/attention/shrink/edits.hpp"
#include "properties/planner/draw.hpp"
#include "properties/property.hpp"

namespace attnfuzz {
namespace {

/// The usual serving step: a long run of equal decodes, past a count at which a planner might change course.
void add_many_decodes(Choices& choices, SplitCase& c) {
  const int edge = 16 << choices.between(0, 7);
  const int count = edge + choices.between(1, 3);
  const int rows = choices.one_in(2) ? 1 : std::min(c.threshold, 8);
  const int before = c.reorder ? choices.between(0, static_cast<int>(c.requests.size())) : 0;
  c.requests.insert(c.requests.begin() + before, count, {.scheduled = rows, .computed = 20, .prompt = 12});
}

Case draw_batch_split(Choices& choices, const Contract& contract, Size /*largest*/) {
  Case c{.split = draw_split(choices)};
  if (choices.one_in(5)) {
    SplitCase longer = *c.split;
    add_many_decodes(choices, longer);
    if (is_valid(longer)) c.split = std::move(longer);
  }
  for (const Feature feature : (kPlannerFeatures - contract.features).members()) remove_feature(c, feature);
  return c;
}

}  // namespace

extern const Property kBatchSplit{"batch-split",
                                  "a planner's order, decode part and micro-batches keep the rules",
                                  1,
                                  {Feature::planner},
                                  draw_batch_split};

}  // namespace attnfuzz
