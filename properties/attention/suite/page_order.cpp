#include "properties/attention/generate/conform.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"

namespace attnfuzz::attention {

extern const Property kPageOrder{"page-order",
                                 "the output is right with the same keys on other pages",
                                 2,
                                 {Feature::permuted_pages},
                                 [](Choices& choices, const Contract& contract, Size largest) {
                                   Contract paged = contract;
                                   paged.features.set(Feature::packed, false);
                                   const Call call = draw_small_call(choices, paged, largest);
                                   Call moved = call;
                                   draw_pages(choices, paged, moved);
                                   if (moved == call) compact_pages(moved, 1);
                                   conform_pairs(moved, paged);
                                   return Case{{call, moved}};
                                 }};

}  // namespace attnfuzz::attention
