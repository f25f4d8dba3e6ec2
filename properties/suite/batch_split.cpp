#include "properties/draw_split.hpp"
#include "properties/edits.hpp"
#include "properties/property.hpp"

namespace attnfuzz {

extern const Property kBatchSplit{
    "batch-split",
    "a planner's order, decode part and micro-batches keep the rules",
    1,
    {Feature::planner},
    [](Choices& choices, const Contract& contract, Size /*largest*/) {
      Case c{.split = draw_split(choices)};
      for (const Feature feature : (kPlannerFeatures - contract.features).members())
        remove_feature(c, feature);
      return c;
    }};

}  // namespace attnfuzz
