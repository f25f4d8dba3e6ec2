#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/draw.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::attention {

void draw_mask(Choices& choices, const Contract& contract, Call& call) {
  call.mask.reset();
  if (contract.has(Feature::tree) && call.options.alignment == Alignment::bottom_right &&
      choices.uses(Feature::tree, 6)) {
    call.mask = tree_mask(0);
    return draw_mask_entries(choices, contract, call);
  }
  const bool boolean = contract.has(Feature::bool_mask);
  const bool additive = contract.has(Feature::additive_mask);
  if (!(boolean || additive) || !choices.uses(boolean ? Feature::bool_mask : Feature::additive_mask, 2))
    return;
  Mask& mask = call.mask.emplace();
  if (additive && (!boolean || !choices.one_in(3))) {
    mask.type = MaskType::same;
    if (!contract.mask_dtypes.empty() && choices.one_in(2))
      mask.type = mask_type_of(choices.pick(contract.mask_dtypes.members()));
  }
  if (contract.has(Feature::broadcast_mask) && choices.mostly_uses(Feature::broadcast_mask, 3)) {
    for (const Axis axis : kMaskAxes)
      mask.broadcast.set(axis, choices.one_in(axis == Axis::column ? 8 : axis == Axis::token ? 3 : 2));
    if (mask.broadcast.empty() && choices.forced.has(Feature::broadcast_mask)) mask.broadcast = {Axis::head};
    if (!mask.broadcast.empty())
      mask.broadcasting =
          choices.pick({Broadcasting::size_one, Broadcasting::expanded, Broadcasting::squeezed});
  }
  draw_mask_entries(choices, contract, call);
}

void drop_a_huge_mask(Call& call) {
  const Extents extents = extents_of(call);
  if (saturating_product({extents.batch, call.heads.q, extents.max_q_len, extents.max_kv_len}) >
      kMostMaskEntries)
    call.mask.reset();
}

void draw_mask_entries(Choices& choices, const Contract& contract, Call& call) {
  using enum MaskPattern;
  drop_a_huge_mask(call);
  if (!call.mask) return;
  Mask& mask = *call.mask;
  mask.seed = static_cast<std::uint32_t>(choices.below(1U << 16U));
  if (call.has_tree()) return;
  mask.pattern = choices.pick({random, random, sparse, leading, leading, trailing, blocks, none});
  mask.empty_rows = contract.has(Feature::rows_without_keys) && choices.uses(Feature::rows_without_keys, 6);
  if (mask.type == MaskType::boolean) return;
  mask.hidden =
      choices.pick({Hidden::minus_infinity, Hidden::minus_infinity, Hidden::lowest, Hidden::minus_10000});
  mask.bias = choices.pick({0.0F, 1.0F, 4.0F, 4.0F, 64.0F});
}

}  // namespace attnfuzz::attention
