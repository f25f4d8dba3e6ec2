#include "properties/merge/draw.hpp"
#include "properties/property.hpp"

namespace attnfuzz {

extern const Property kMergesParts{"merges-parts",
                                   "two partial results merge to within the bound, empty ones too",
                                   1,
                                   {Feature::merge},
                                   [](Choices& choices, const Contract& contract, Size largest) {
                                     return Case{.merge = draw_merge(choices, contract, largest)};
                                   }};

}  // namespace attnfuzz
