#include "properties/attention/generate/conform.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {

extern const Property kAnySplitCount{"any-split-count",
                                     "the output is right with any number of KV splits",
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
