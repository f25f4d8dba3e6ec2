#include "properties/backward/draw.hpp"

#include <algorithm>
#include <cmath>

#include "properties/attention/generate/draw.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz::backward {
namespace {

/// With normal values, the effect of one term on a longer sum falls below the bound.
constexpr int kLongSum = 1024;
/// The oracle's memory for a mask's gradient grows with the number of scores.
constexpr std::int64_t kMostDrawnMaskGradients = 1 << 20;

void draw_upstream(Choices& choices, Pass& c) {
  using enum ValuePattern;
  Call& call = c.call;
  if (call.requests.empty()) return;
  const Extents extents = extents_of(call);
  // The statistical test judges these, however long the sums are.
  if (choices.one_in(5)) {
    const double scale = attention::score_scale_of(call) * std::sqrt(call.heads.qk_size);
    call.values = {.seed = call.values.seed, .score_gain = attention::gain_near(1.4 / scale)};
    c.dout.gain = safe_gain(call);
    return;
  }
  if (choices.one_in(3)) {
    const double cap = call.options.softcap;
    set_comb_scores(call, cap > 0 ? std::min(cap, 8.0) : choices.pick({1.0, 1.0, 3.0}));
    // dS is a difference, of which little is left if all values have one sign.
    if (call.values.v != probe) call.values = {call.values.seed, call.values.scores, call.values.score_gain};
  }
  Upstream& dout = c.dout;
  const bool is_long = std::int64_t{extents.max_q_len} * call.heads.group() > kLongSum;
  dout.pattern = is_long ? choices.pick({probe, probe, stripes})
                         : choices.pick({normal, normal, stripes, stripes, probe, one_sign});
  dout.gain = safe_gain(call) * choices.pick({1.0F, 1.0F, 0x1p-5F});
  if (dout.pattern == one_sign) dout.gain = std::min(dout.gain, 1.0F);
  if (dout.pattern != probe) return;
  // The positions count back from the last row, so these are the last rows, the first, and some near a tile's
  // edge.
  const int count = choices.between(1, std::clamp(call.heads.v_size / 4, 1, 6));
  const int run = call.heads.v_size / count;
  for (int i = 0; i < count; ++i) {
    const int rows = std::max(choices.pick(call.requests).q_len, 1);
    const int inner = attention::draw_length(choices, call, rows);
    dout.probes.push_back(std::max(rows - choices.pick({rows, inner + run / 2, inner + run / 2, run}), 0));
  }
}

void draw_gradient_layouts(Choices& choices, const Contract& contract, Pass& c) {
  const Call shape{.dtype = c.call.dtype, .placement = {.form = c.call.placement.form}};
  const auto wants = [&](Feature feature, int one_in) {
    return contract.has(feature) && choices.uses(feature, one_in);
  };
  const auto draw = [&](Gradient gradient) {
    constexpr int kTries = 4;
    for (int tries = 0; tries < kTries && c.layout(gradient) == Layout{}; ++tries) {
      Layout& layout = c.layout(gradient) =
          attention::draw_layout(choices, contract, shape, primal_of(gradient));
      if (gradient == Gradient::dout && contract.with_forward && choices.one_in(6)) {
        layout = {.order = axes_of(c, gradient)};
        std::iter_swap(layout.order.end() - 1, std::ranges::find(layout.order, Axis::token));
      }
      if (violation(contract, c)) layout = {};
    }
  };
  if (wants(Feature::strided_dout, 3)) draw(Gradient::dout);
  if (wants(Feature::strided_gradients, 4)) {
    for (const Gradient gradient : {Gradient::dq, Gradient::dk, Gradient::dv}) draw(gradient);
  }
  if (!wants(Feature::broadcast_dout, 8)) return;
  // A sum or a mean over all axes is the usual source of these.
  const bool is_whole = choices.one_in(2);
  const bool may_share_columns = contract.with_forward || contract.strided_columns;
  for (const Axis axis : axes_of(c, Gradient::dout))
    c.dout.broadcast.set(axis,
                         (is_whole || choices.one_in(2)) && (axis != Axis::column || may_share_columns));
  if (c.dout.broadcast.empty()) c.dout.broadcast = {Axis::head};
  if (c.dout.broadcast.has(Axis::token) || c.dout.broadcast.has(Axis::column))
    c.dout = {choices.pick({ValuePattern::one_sign, ValuePattern::normal}),
              std::min(c.dout.gain, 1.0F),
              {},
              c.dout.broadcast};
  if (violation(contract, c)) c.layout(Gradient::dout) = {};
}

}  // namespace

void set_comb_scores(Call& call, double spread) {
  const int scoring = (call.heads.qk_size + 7) / 8;
  call.values.scores = ScorePattern::comb;
  call.values.score_gain =
      attention::gain_near(1.4 * spread / (attention::score_scale_of(call) * std::sqrt(scoring)));
}

float safe_gain(const Call& call) {
  const double v = std::abs(call.values.v_gain) * (call.values.v == ValuePattern::spelled ? 64 : 1);
  return std::min(attention::gain_near(32 / (v * std::max(attention::score_scale_of(call), 1.0))), 32.0F);
}

Pass draw_gradients(Choices& flags, Choices& choices, const Contract& contract, Call call) {
  Pass c{std::move(call)};
  flags.forced = flags.forced | (choices.forced & kOnlyInBackward);
  const auto wants = [&](Feature feature, int one_in) {
    return contract.has(feature) && flags.uses(feature, one_in);
  };
  const Extents extents = extents_of(c.call);
  c.with_dlse = wants(Feature::dlse, 2) && c.call.placement.with_lse;
  c.with_dmask = wants(Feature::dmask, 2) && has_differentiable_mask(c.call) &&
                 extents.q_rows * c.call.heads.q * extents.max_kv_len <= kMostDrawnMaskGradients;
  c.deterministic = wants(Feature::deterministic, 4);
  draw_upstream(choices, c);
  draw_gradient_layouts(choices, contract, c);
  return c;
}

Pass draw_gradients(Choices& choices, const Contract& contract, Call call) {
  if (!contract.compiles()) return draw_gradients(choices, choices, contract, std::move(call));
  const Heads& heads = call.heads;
  RandomChoices flags(
      random_for(static_cast<std::uint64_t>(call.dtype), (heads.q * 31 + heads.kv) * 1031 + heads.qk_size));
  return draw_gradients(flags, choices, contract, std::move(call));
}

}  // namespace attnfuzz::backward
