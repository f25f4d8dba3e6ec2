#include <algorithm>
#include <cmath>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/draw.hpp"

namespace attnfuzz::attention {
namespace {

/// Draws the position of a key next to an edge of a mask, page, tile, split or request.
int draw_edge(Choices& choices, const Call& call) {
  const Request& request = choices.pick(call.requests);
  const Options& options = call.options;
  const int last_row = std::max(request.q_len - 1, 0);
  const int row = choices.one_in(2) ? choices.between(0, last_row) : choices.pick({last_row, 0});
  const std::int64_t position =
      options.alignment == Alignment::top_left ? row : request.kv_len - request.q_len + row;
  std::int64_t key = 0;
  const KeysSeen seen = keys_seen(options, request, row);
  switch (choices.between(0, 5)) {
    case 0: key = position; break;
    case 1: key = seen.first; break;
    case 2:
      key = options.window_right >= 0 ? position + options.window_right : request.kv_len;
      if (options.chunk > 0) key = seen.end - 1;
      break;
    case 3: {
      const int parts = choices.between(2, 8);
      key = std::int64_t{request.kv_len} * choices.between(1, parts - 1) / parts;
      break;
    }
    default: key = draw_length(choices, call, std::max(request.kv_len, 1)); break;
  }
  return static_cast<int>(std::clamp<std::int64_t>(key, 0, std::max(request.kv_len - 1, 0)));
}

/// The factor by which the first head's descales multiply a score.
double descale_of(const Fp8& fp8) {
  const auto first = [](const std::vector<float>& descales) {
    return descales.empty() ? 1.0 : descales.front();
  };
  return first(fp8.q_descale) * first(fp8.k_descale);
}

/// Scales random keys to the top of the type's range, as a quantiser does, or down into its subnormals.
float draw_k_gain(Choices& choices, const Fp8& fp8) {
  const bool e4m3 = fp8.dtype == Dtype::e4m3;
  if (descale_of(fp8) < 0x1p-4) return choices.pick({128.0F, 16.0F, e4m3 ? 128.0F : 0x1p14F});
  return choices.pick({1.0F, 1.0F, 128.0F, 0x1p-6F});
}

constexpr float kMostScaledGain = 256;

float gain_limit(Dtype fp8) { return fp8 == Dtype::e4m3 ? 0x1p7F : 0x1p14F; }

void limit_v_gain(const Call& call, Values& values) {
  // If all of V were clamped to the type's largest value, the output would not depend on the weights.
  if (call.fp8) values.v_gain = std::min(values.v_gain, gain_limit(call.fp8->dtype));
  // A kernel may dequantise to 16 bits.
  if (call.scaled) values.v_gain = std::clamp(values.v_gain, -kMostScaledGain, kMostScaledGain);
  if (call.v_in_k && scores_use_latent(values)) values.v_gain = 1;
}

void draw_scores(Choices& choices, Call& call) {
  using enum ScorePattern;
  Values& values = call.values;
  const double root = std::sqrt(call.heads.qk_size);
  const double scale = score_scale_of(call);
  values.scores = choices.pick(
      {normal, normal, normal, normal, peaked, peaked, flat, rising, falling, far_below, far_apart, needle});
  switch (values.scores) {
    case normal:
    case peaked: {
      // A soft cap changes only scores that are about as large as the cap.
      const double spread = call.options.softcap > 8 && choices.one_in(2) ? 8 : 1;
      if (call.fp8 && !call.v_in_k) values.k_gain = draw_k_gain(choices, *call.fp8);
      values.score_gain = gain_near(1.4 * spread / (scale * root * values.k_gain));
      return;
    }
    case flat:
    case comb: return;
    case rising:
    case falling: {
      const double steepest = 2048.0 / std::max(extents_of(call).max_kv_len, 1);
      values.score_gain = gain_near(std::min(choices.pick({0.125, 0.02, 1.0, 4.0}), steepest) / scale);
      return;
    }
    case far_below:
      values.score_gain = gain_near(choices.pick({128, 1024, 8192, 16384}) / (4096 * scale));
      return;
    case far_apart:
      values.score_gain = gain_near(choices.pick({16, 128, 1024, 8192}) / (4096 * scale));
      return;
    case needle:
      values.score_gain = gain_near(choices.pick({16, 32, 8}) / (256 * scale));
      values.needle = draw_edge(choices, call);
      return;
  }
}

void draw_v(Choices& choices, Call& call) {
  using enum ValuePattern;
  Values& values = call.values;
  // With normal values, the effect of one key on a long row falls below the bound.
  const bool long_rows = extents_of(call).max_kv_len > 2048;
  values.v = long_rows ? choices.pick({probe, probe, stripes, one_sign})
                       : choices.pick({normal, normal, stripes, stripes, probe, probe, one_sign});
  // A list seldom names the few keys that a probe shows.
  if (call.lists && values.v == probe) values.v = long_rows ? stripes : normal;
  if (values.scores == ScorePattern::needle && choices.one_in(2)) values.v = spelled;
  switch (values.v) {
    case normal: values.v_gain = choices.pick({1.0F, 1.0F, 64.0F, 0x1p-6F}); return;
    case spelled: return;
    case one_sign:
      values.v_gain = choices.pick({1.0F, 128.0F, -128.0F, call.dtype == Dtype::fp16 ? 0x1p13F : 0x1p20F});
      return;
    case probe: {
      const int count = choices.between(1, std::clamp(call.heads.v_size / 4, 1, 6));
      const int run = call.heads.v_size / count;
      for (int i = 0; i < count; ++i)
        values.probes.push_back(std::max(draw_edge(choices, call) - run / 2, 0));
      [[fallthrough]];
    }
    // A small weight times 1 would be subnormal in fp16.
    case stripes: values.v_gain = long_rows || choices.one_in(2) ? 256 : 1; return;
  }
}

}  // namespace

float gain_near(double wanted) { return std::ldexp(1.0F, std::clamp(std::ilogb(wanted), -10, 8)); }

double score_scale_of(const Call& call) {
  const double stated = std::abs(call.options.scale.value_or(0));
  return (stated > 0 ? stated : 1 / std::sqrt(call.heads.qk_size)) * (call.fp8 ? descale_of(*call.fp8) : 1);
}

void draw_values(Choices& choices, Call& call) {
  call.values = {.seed = static_cast<std::uint32_t>(choices.below(1U << 16U))};
  if (call.requests.empty()) return;
  draw_scores(choices, call);
  draw_v(choices, call);
  limit_v_gain(call, call.values);
}

std::vector<Values> revealing_values(const Call& call) {
  using enum ScorePattern;
  const double scale = score_scale_of(call);
  const float spread = gain_near(1.4 / (scale * std::sqrt(call.heads.qk_size)));
  const int last = std::max(extents_of(call).max_kv_len - 1, 0);
  const auto needle_of = [&](int score, int key, ValuePattern v) {
    return Values{.scores = needle, .score_gain = gain_near(score / (256 * scale)), .needle = key, .v = v};
  };
  // The last key's score exceeds all the others by about 2, which is too little to make some kernels rescale.
  Values slight_rise = needle_of(16, last, ValuePattern::stripes);
  slight_rise.k_gain = 0.125F;
  std::vector<Values> all{
      {.scores = peaked, .score_gain = spread, .v = ValuePattern::stripes},
      {.scores = flat, .v = ValuePattern::stripes, .v_gain = 256},
      slight_rise,
      {.scores = flat,
       .v = ValuePattern::probe,
       .v_gain = 256,
       .probes = {std::max(last + 1 - call.heads.v_size, 0)}},
      needle_of(16, last, ValuePattern::spelled),
      needle_of(16, 0, ValuePattern::spelled),
      {.scores = far_below, .score_gain = gain_near(128 / (4096 * scale)), .v = ValuePattern::one_sign},
      {.score_gain = spread},
      call.values};
  // An overflow that only just happens depends on the luck of single elements, so the call's own values are
  // raised.
  if (all.back().v == ValuePattern::one_sign) {
    all.back().v_gain = std::clamp(all.back().v_gain * 1.25F, -limits::kGain, limits::kGain);
  } else {
    all.back().score_gain = std::clamp(all.back().score_gain * 2, -limits::kGain, limits::kGain);
  }
  for (Values& values : all) limit_v_gain(call, values);
  return all;
}

}  // namespace attnfuzz::attention
