#include "problem/backward/case.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/validate.hpp"
#include "support/error.hpp"
#include "support/members.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::backward {
namespace {

/// The oracle keeps a value and a bound for each entry of the mask's gradient.
constexpr std::int64_t kMostMaskGradients = 1 << 26;
/// A gradient's buffer is always dense, so it has no far offsets.
constexpr std::int64_t kGradientSpan = std::int64_t{1} << 31;

void validate_upstream(const Case& c) {
  const Upstream& dout = c.dout;
  if (!(std::abs(dout.gain) <= limits::kGain))
    refuse("backward.dout.gain", fmt::format("must be at most {} in magnitude", limits::kGain));
  check_count("backward.dout.probes", dout.probes.size(), limits::kProbes, "entries");
  for (const int probe : dout.probes) check_range("backward.dout", ".probes", probe, 0, limits::kLength);
  if (dout.pattern == ValuePattern::probe && dout.probes.empty())
    refuse("backward.dout.probes", "the probe pattern needs the position of at least one row");
  const std::vector<Axis> axes = axes_of(c, Gradient::dout);
  for (const Axis axis : dout.broadcast.members()) {
    if (std::ranges::count(axes, axis) == 0)
      refuse("backward.dout.broadcast", fmt::format("dO has no axis named {}", name_of(axis)));
  }
}

}  // namespace

std::vector<Axis> axes_of(const Case& c, Gradient gradient) {
  return axes_of(Placement{.form = c.call.placement.form}, primal_of(gradient));
}

Geometry geometry_of(const Case& c, Gradient gradient) {
  const Placement& given = c.call.placement;
  const Call plain{.heads = c.call.heads,
                   .placement = {.form = given.form,
                                 .spare_keys = given.spare_keys,
                                 .spare_tokens = given.spare_tokens,
                                 .unused_rows = given.unused_rows}};
  const PerAxis sizes = geometry_of(plain, extents_of(c.call), primal_of(gradient)).sizes;
  const std::vector<Axis> shared =
      gradient == Gradient::dout ? c.dout.broadcast.members() : std::vector<Axis>{};
  PerAxis stored = sizes;
  for (const Axis axis : shared) stored[axis] = std::min<std::int64_t>(stored[axis], 1);
  Geometry geometry = lay_out(c.layout(gradient), axes_of(c, gradient), stored);
  geometry.sizes = sizes;
  for (const Axis axis : shared) geometry.strides[axis] = 0;
  return geometry;
}

bool has_differentiable_mask(const Call& call) {
  const auto is_like_first = [&](const Request& request) {
    return request.q_len == call.requests.front().q_len && request.kv_len == call.requests.front().kv_len;
  };
  return call.mask && call.mask->type != MaskType::boolean && call.placement.spare_keys == 0 &&
         std::ranges::all_of(call.requests, is_like_first);
}

void members(Members& m, Case& c) {
  m.nested(
      "backward",
      [&](Members& inner) {
        inner.required("call", c.call);
        inner.nested("dout", [&](Members& dout) {
          dout("pattern", c.dout.pattern);
          dout("gain", c.dout.gain, 1);
          dout("probes", c.dout.probes);
          dout("broadcast", c.dout.broadcast);
        });
        inner("with_dlse", c.with_dlse);
        inner("with_dmask", c.with_dmask);
        inner("deterministic", c.deterministic);
        inner.nested("layouts", [&](Members& layouts) {
          for (const Gradient gradient : every<Gradient>()) layouts(name_of(gradient), c.layout(gradient));
        });
      },
      /*is_required=*/true);
}

void validate(const Case& c) {
  const Call& call = c.call;
  attention::validate_alone(call, "backward.call");
  if (const Features serving = attnfuzz::features_used(call) & kOnlyForward; !serving.empty())
    refuse("backward.call", "has features that a backward pass cannot have: " + serving.text());
  validate_upstream(c);
  if (c.with_dlse && !call.placement.with_lse)
    refuse("backward.with_dlse", "needs a call whose placement has with_lse");
  if (c.with_dmask && !has_differentiable_mask(call))
    refuse("backward.with_dmask", "needs an additive mask, and requests that all have the same lengths");
  const Extents extents = extents_of(call);
  if (c.with_dmask &&
      saturating_product({extents.q_rows, call.heads.q, extents.max_kv_len}) > kMostMaskGradients)
    refuse("backward.with_dmask", fmt::format("is limited to {} scores", kMostMaskGradients));
  for (const Gradient gradient : every<Gradient>()) {
    const std::string field = fmt::format("backward.layouts.{}", name_of(gradient));
    validate(c.layout(gradient), axes_of(c, gradient), kGradientSpan, field);
    if (geometry_of(c, gradient).span > kGradientSpan)
      refuse(field, fmt::format("the buffer spans more than the limit of {} elements", kGradientSpan));
  }
}

Features features_used(const Case& c) {
  Features used = attnfuzz::features_used(c.call) | Features{Feature::backward};
  used.set(Feature::dlse, c.with_dlse);
  used.set(Feature::dmask, c.with_dmask);
  used.set(Feature::deterministic, c.deterministic);
  used.set(Feature::broadcast_dout, !c.dout.broadcast.empty());
  for (const Gradient gradient : every<Gradient>()) {
    if (c.layout(gradient) != Layout{})
      used.set(gradient == Gradient::dout ? Feature::strided_dout : Feature::strided_gradients);
  }
  return used;
}

std::int64_t work_of(const Case& c) { return saturating_product({kWorkFactor, attnfuzz::work_of(c.call)}); }

std::vector<CallSizes> sizes_of(const Case& c) { return {attention::sizes_of(c.call)}; }

std::vector<std::string> describe(const Case& c) {
  std::string text = attnfuzz::describe(c.call) + ", backward";
  if (c.dout.pattern != ValuePattern::normal) text += fmt::format(", {} dO", name_of(c.dout.pattern));
  if (c.dout.gain != 1) text += fmt::format(", dO times {}", c.dout.gain);
  if (!c.dout.broadcast.empty()) text += fmt::format(", dO broadcast over [{}]", c.dout.broadcast.text());
  for (const Gradient gradient : every<Gradient>()) {
    if (c.layout(gradient) != Layout{}) text += fmt::format(", strided {}", name_of(gradient));
  }
  if (c.with_dlse) text += ", a gradient of the LSE";
  if (c.with_dmask) text += ", the mask's gradient";
  if (c.deterministic) text += ", deterministic";
  return {text};
}

std::vector<Configuration> configurations_in(const Case& c) {
  Configuration numbers = attention::configuration_of(c.call);
  for (const bool flag : {c.with_dlse, c.with_dmask, c.deterministic}) numbers.push_back(flag ? 1 : 0);
  return {numbers};
}

}  // namespace attnfuzz::backward
