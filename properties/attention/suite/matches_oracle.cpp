#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {

extern const Property kMatchesOracle{"matches-oracle",
                                     "output and log-sum-exp are within the bound of the exact answer",
                                     16,
                                     {},
                                     [](Choices& choices, const Contract& contract, Size largest) {
                                       return Case{{draw_small_call(choices, contract, largest)}};
                                     }};

}  // namespace attnfuzz::attention
