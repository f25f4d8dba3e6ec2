#include "problem/backward/pass.hpp"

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

void validate_upstream(const Pass& c, const std::string& path) {
  const Upstream& dout = c.dout;
  if (!(std::abs(dout.gain) <= limits::kGain))
    refuse(path + ".dout.gain", fmt::format("must be at most {} in magnitude", limits::kGain));
  check_count(path + ".dout.probes", dout.probes.size(), limits::kProbes, "entries");
  for (const int probe : dout.probes) check_range(path + ".dout", ".probes", probe, 0, limits::kLength);
  if (dout.pattern == ValuePattern::probe && dout.probes.empty())
    refuse(path + ".dout.probes", "the probe pattern needs the position of at least one row");
  const std::vector<Axis> axes = axes_of(c, Gradient::dout);
  for (const Axis axis : dout.broadcast.members()) {
    if (std::ranges::count(axes, axis) == 0)
      refuse(path + ".dout.broadcast", fmt::format("dO has no axis named {}", name_of(axis)));
  }
}

}  // namespace

std::vector<Axis> axes_of(const Pass& c, Gradient gradient) {
  return axes_of(Placement{.form = c.call.placement.form}, primal_of(gradient));
}

Geometry geometry_of(const Pass& c, Gradient gradient) {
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

void members(Members& m, Pass& c) {
  m.required("call", c.call);
  m.nested("dout", [&](Members& dout) {
    dout("pattern", c.dout.pattern);
    dout("gain", c.dout.gain, 1);
    dout("probes", c.dout.probes);
    dout("broadcast", c.dout.broadcast);
  });
  m("with_dlse", c.with_dlse);
  m("with_dmask", c.with_dmask);
  m("deterministic", c.deterministic);
  m.nested("layouts", [&](Members& layouts) {
    for (const Gradient gradient : every<Gradient>()) layouts(name_of(gradient), c.layout(gradient));
  });
}

void validate(const Pass& c, const std::string& path) {
  const Call& call = c.call;
  attention::validate_alone(call, path + ".call");
  if (const Features serving = attnfuzz::features_used(call) & kOnlyForward; !serving.empty())
    refuse(path + ".call", "has features that a backward pass cannot have: " + serving.text());
  validate_upstream(c, path);
  if (c.with_dlse && !call.placement.with_lse)
    refuse(path + ".with_dlse", "needs a call whose placement has with_lse");
  if (c.with_dmask && !has_differentiable_mask(call))
    refuse(path + ".with_dmask", "needs an additive mask, and requests that all have the same lengths");
  const Extents extents = extents_of(call);
  if (c.with_dmask &&
      saturating_product({extents.q_rows, call.heads.q, extents.max_kv_len}) > kMostMaskGradients)
    refuse(path + ".with_dmask", fmt::format("is limited to {} scores", kMostMaskGradients));
  for (const Gradient gradient : every<Gradient>()) {
    const std::string field = fmt::format("{}.layouts.{}", path, name_of(gradient));
    validate(c.layout(gradient), axes_of(c, gradient), kGradientSpan, field);
    if (geometry_of(c, gradient).span > kGradientSpan)
      refuse(field, fmt::format("the buffer spans more than the limit of {} elements", kGradientSpan));
  }
}

Features features_used(const Pass& c) {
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

std::int64_t work_of(const Pass& c) { return saturating_product({kWorkFactor, attnfuzz::work_of(c.call)}); }

std::string describe(const Pass& c) {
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
  return text;
}

}  // namespace attnfuzz::backward
