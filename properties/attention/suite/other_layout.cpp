#include "properties/attention/generate/conform.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {

extern const Property kOtherLayout{
    "other-layout",
    "the output is right with other strides, another page size, or packed instead of paged",
    2,
    {},
    [](Choices& choices, const Contract& contract, Size largest) {
      const Call call = draw_small_call(choices, contract, largest);
      Call other = call;
      if (choices.one_in(2)) {
        draw_paging(choices, contract, other);
        if (other.placement.paging) draw_pages(choices, contract, other);
      }
      draw_layouts(choices, contract, other);
      conform_pairs(other, contract);
      return Case{{call, other}};
    }};

}  // namespace attnfuzz::attention
