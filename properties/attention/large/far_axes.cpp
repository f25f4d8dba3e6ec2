// Calls in which one axis of one tensor reaches an offset of 2^32 elements. Real tensors do that through
// their size, which no case could afford. So these calls are small, and the axis has a very large stride.
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/attention/large/outline.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz::attention {
namespace {

struct FarAxis {
  Tensor tensor;
  Axis axis;
  Features needs;
};

std::vector<FarAxis> far_axes_of(const Contract& contract) {
  std::vector<FarAxis> axes;
  for (const Axis axis : {Axis::token, Axis::head, Axis::batch}) {
    if (axis == Axis::batch && contract.form == Form::thd) continue;
    for (const Tensor tensor : {Tensor::q, Tensor::k, Tensor::v, Tensor::out}) {
      if (!is_cache(tensor) || contract.has(Feature::packed)) axes.push_back({tensor, axis, {}});
    }
    for (const Feature mask : {Feature::additive_mask, Feature::bool_mask}) {
      if (contract.has(mask)) axes.push_back({Tensor::mask, axis, {mask}});
    }
  }
  return axes;
}

}  // namespace

std::optional<Call> draw_far_axis_call(Choices& choices, const Contract& contract, std::uint64_t seed,
                                       std::int64_t number) {
  using enum Feature;
  if (!contract.has(far_offsets) || !contract.has(strides)) return std::nullopt;
  const std::vector<FarAxis> axes = far_axes_of(contract);
  const auto [tensor, axis, needs] = axes[number % axes.size()];
  // A kernel may compute a wide offset for each tile and a narrow one within it, or the other way round. So a
  // tile of up to 128 tokens starts at the limit.
  const int first_far = axis == Axis::token ? 128 : 3;

  // These features would make the axis shorter, or tie it to another tensor's.
  Contract narrow = contract;
  narrow.features = contract.features - Features{broadcast_kv, broadcast_mask, fused_kv, mla_absorbed};
  if (is_cache(tensor)) narrow.features.set(paged, false);
  if (contract.compiles()) narrow.features = narrow.features & Features{packed, several_requests, strides};
  narrow.features = consistent(with_required(contract, needs) | narrow.features);

  Call call;
  RandomChoices of_run(rc::Random({seed, 0, 5, 0}));
  draw_configuration(contract.compiles() ? of_run : choices, narrow, call);
  set_heads(narrow, axis == Axis::head ? first_far + 1 : 1, 1, call.heads);
  set_batch(narrow, axis == Axis::batch ? first_far + 1 : 1, call);
  const int tokens = (axis == Axis::token ? first_far : 0) + choices.between(1, 20);
  for (Request& request : call.requests) request.q_len = request.kv_len = tokens;
  apply_limits(narrow, call);
  choices.forced = needs;
  draw_all_but_shape(choices, narrow, call);
  choices.forced = {};
  conform_pairs(call, narrow);
  if (tensor == Tensor::mask && !call.mask) return std::nullopt;
  stretch_axis(contract, tensor, axis, (std::int64_t{1} << 32) / first_far + 1, call);
  const Case c{{call}};
  return is_valid(c) && !violation(contract, c) ? std::optional(call) : std::nullopt;
}

}  // namespace attnfuzz::attention
