#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {

extern const Property kRepeats{"repeats",
                               "right every time that one call is repeated, which a race is not",
                               1,
                               {},
                               [](Choices& choices, const Contract& contract, Size largest) {
                                 const Call call = draw_small_call(choices, contract, largest);
                                 return Case{std::vector(choices.between(2, 4), call)};
                               }};

}  // namespace attnfuzz::attention
