#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {

extern const Property kRepeats{"repeats",
                               "a repeated call is right every time (this catches races)",
                               1,
                               {},
                               [](Choices& choices, const Contract& contract, Size largest) {
                                 const Call call = draw_small_call(choices, contract, largest);
                                 return Case{std::vector(choices.between(2, 4), call)};
                               }};

}  // namespace attnfuzz::attention
