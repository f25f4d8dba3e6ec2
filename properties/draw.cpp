#include "properties/draw.hpp"

#include <algorithm>

#include "problem/shapes.hpp"
#include "properties/edits.hpp"

namespace attnfuzz {

Size draw_size(Choices& choices, Size largest) {
  const int lot = choices.between(1, 32);
  return std::min(largest, lot == 32 ? Size::large : lot > 27 ? Size::medium : Size::small);
}

int draw_splits(Choices& choices, const Contract& contract, const Call& call) {
  // Each split takes a copy of the output in the workspace.
  constexpr std::int64_t kMostPartialRows = 1 << 17;
  const Extents extents = extents_of(call);
  const std::int64_t rows = std::max<std::int64_t>(extents.q_rows + extents.batch, 1) * call.heads.q;
  const auto most = static_cast<int>(
      std::clamp<std::int64_t>(kMostPartialRows / rows, 1, std::min(contract.max_splits, 256)));
  return std::min(most, choices.pick({1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 33, 128, extents.max_kv_len + 1}));
}

Call draw_call(Choices& choices, const Contract& contract, Size size) {
  Call call;
  draw_shape(choices, contract, size, call);
  draw_options(choices, contract, call);
  conform(call, contract);
  draw_values(choices, call);

  Placement& placement = call.placement;
  if (contract.has(Feature::lse) && !choices.one_in(3)) placement.with_lse = true;
  if (contract.has(Feature::splits) && choices.one_in(2))
    placement.splits = draw_splits(choices, contract, call);
  if (contract.has(Feature::stream) && choices.one_in(4)) placement.launch = Launch::stream;
  if (placement.paging) draw_pages(choices, contract, call);
  draw_layouts(choices, contract, call);
  if (size <= Size::small && choices.one_in(24)) draw_far_offsets(choices, contract, call);
  return call;
}

Call draw_small_call(Choices& choices, const Contract& contract, Size largest) {
  const Size size = draw_size(choices, std::min(largest, Size::medium));
  return draw_call(choices, contract, size);
}

}  // namespace attnfuzz
