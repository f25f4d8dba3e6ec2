// One backward pass of attention: a forward call, and the gradient that flows into its output.
// docs/reference/backward.md describes it.
#pragma once

#include "problem/attention/case.hpp"
#include "problem/attention/shapes.hpp"

namespace attnfuzz::backward {

/// The gradients that have a layout of their own. Each has the axes of the tensor that it belongs to.
enum class Gradient { dout, dq, dk, dv };
constexpr auto names(Gradient) { return std::array{"dout", "dq", "dk", "dv"}; }

constexpr Tensor primal_of(Gradient gradient) {
  return std::array{Tensor::out, Tensor::q, Tensor::k, Tensor::v}.at(static_cast<std::size_t>(gradient));
}

/// The values of dO. They follow V's patterns, with a row's distance from its request's last row as the
/// position.
struct Upstream {
  ValuePattern pattern = ValuePattern::normal;
  float gain = 1;
  std::vector<int> probes;
  EnumSet<Axis> broadcast;  ///< dO has a stride of 0 along these axes, as it has after sum().backward().

  bool operator==(const Upstream&) const = default;
};

struct Pass {
  Call call;
  Upstream dout;
  bool with_dlse = false;      ///< The log-sum-exp gets a gradient too.
  bool with_dmask = false;     ///< The gradient of the additive mask is wanted.
  bool deterministic = false;  ///< The subject is asked for the same bits on every run, and runs repeatedly.
  std::array<Layout, names(Gradient{}).size()> layouts;

  Layout& layout(Gradient gradient) { return layouts.at(static_cast<std::size_t>(gradient)); }
  const Layout& layout(Gradient gradient) const { return layouts.at(static_cast<std::size_t>(gradient)); }
  bool operator==(const Pass&) const = default;
};

/// The features of serving, which no backward pass has.
inline constexpr Features kOnlyForward = kStageFeatures | Features{Feature::descale_per_request,
                                                                   Feature::paged,
                                                                   Feature::permuted_pages,
                                                                   Feature::shared_pages,
                                                                   Feature::expired_pages,
                                                                   Feature::splits,
                                                                   Feature::graph,
                                                                   Feature::append,
                                                                   Feature::tree,
                                                                   Feature::fp8_kv,
                                                                   Feature::fp8_qkv,
                                                                   Feature::descale,
                                                                   Feature::descale_per_head,
                                                                   Feature::mla_absorbed,
                                                                   Feature::cache_layout};

/// A backward case has about this many times the work of its forward call.
inline constexpr std::int64_t kWorkFactor = 4;

/// The axes of a gradient, in their usual order.
std::vector<Axis> axes_of(const Pass& c, Gradient gradient);
Geometry geometry_of(const Pass& c, Gradient gradient);
/// Whether the call allows a gradient of its mask: the mask must be additive, and no request may be padded.
bool has_differentiable_mask(const Call& call);

void members(Members& m, Pass& c);
/// Throws an Error that names the field under `path`.
void validate(const Pass& c, const std::string& path);
Features features_used(const Pass& c);
std::int64_t work_of(const Pass& c);
std::string describe(const Pass& c);

}  // namespace attnfuzz::backward
