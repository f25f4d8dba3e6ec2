#include "properties/conform.hpp"
#include "properties/edits.hpp"
#include "properties/property.hpp"

namespace attnfuzz {

extern const Property kAloneOrBatched{"alone-or-batched",
                                      "a request is right by itself and among others, in any order",
                                      2,
                                      {Feature::several_requests},
                                      [](Choices& choices, const Contract& contract, Size largest) {
                                        const Call batch = draw_small_call(choices, contract, largest);
                                        Call other = batch;
                                        choices.shuffle(other.requests);
                                        if (other.requests.size() > 1 && !choices.one_in(4))
                                          other.requests.resize(1);
                                        conform(other, contract);
                                        return Case{{batch, other}};
                                      }};

}  // namespace attnfuzz
