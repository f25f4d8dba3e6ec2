#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {

extern const Property kMatchesOracle{"matches-oracle",
                                     "output and log-sum-exp are within the bound of the exact answer",
                                     16,
                                     {},
                                     [](Choices& choices, const Contract& contract, Size largest) {
                                       const Size size = draw_size(choices, largest);
                                       return Case{{draw_call(choices, contract, size)}};
                                     }};

}  // namespace attnfuzz::attention
