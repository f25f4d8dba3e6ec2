#include "properties/attention/generate/conform.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {

extern const Property kAnySplitCount{"any-split-count",
                                     "still right with the keys cut into any number of parts",
                                     2,
                                     {Feature::splits},
                                     [](Choices& choices, const Contract& contract, Size largest) {
                                       const Call call = draw_small_call(choices, contract, largest);
                                       Call other = call;
                                       other.placement.splits = draw_splits(choices, contract, call);
                                       if (other == call) other.placement.splits = 0;
                                       conform_pairs(other, contract);
                                       return Case{{call, other}};
                                     }};

}  // namespace attnfuzz::attention
