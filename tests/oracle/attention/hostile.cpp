#include "tests/oracle/attention/hostile.hpp"

#include <fmt/core.h>

#include <cstdlib>

namespace attnfuzz::oracle::test {
namespace {

enum class Scores { normal, peaked, flat, ramp, far_below, one_sign, cancelling, two_levels, tiny };
constexpr auto names(Scores) {
  return std::array{"normal",   "peaked",     "flat",       "ramp", "far_below",
                    "one_sign", "cancelling", "two_levels", "tiny"};
}

enum class Values { normal, probes, constant, large, tiny, first_apart };
constexpr auto names(Values) {
  return std::array{"normal", "probes", "constant", "large", "tiny", "first_apart"};
}

template <NamedEnum E>
E any(Random& random) {
  return kEvery<E>.at(random.below(static_cast<int>(kEvery<E>.size())));
}

/// Patterns that repeat one number make every rounding err the same way.
void fill_scores(Request& request, Scores pattern, Random& random) {
  const double level = 1 + random.uniform();
  const double widest_gap = one_of(random, {0.1, 3.0, 40.0, 250.0});
  const double gap = widest_gap * random.uniform();
  request.q.fill([&](std::int64_t, int, int column) -> double {
    switch (pattern) {
      case Scores::normal: return random.normal();
      case Scores::peaked: return 8 * random.normal();
      case Scores::flat: return 0;
      case Scores::one_sign:
      case Scores::cancelling: return level;
      case Scores::tiny: return 3e-5 * level;
      case Scores::far_below: return column == 0 ? 256 : column == 1 ? 1 : 0;
      default: return column == 0 ? 1 : 0;
    }
  });
  request.k.fill([&](std::int64_t key, int, int column) -> double {
    switch (pattern) {
      case Scores::ramp: return gap * static_cast<double>(key) / static_cast<double>(request.kv_len);
      case Scores::far_below: return column == 0 ? -940 : 4 * random.normal();
      case Scores::one_sign: return 4 + random.uniform();
      case Scores::cancelling: return (column < 4 ? 100 : column < 8 ? -100 : 0) + random.normal();
      case Scores::two_levels: return key == 0 ? 0 : -gap;
      case Scores::tiny: return 1000 * random.normal();
      default: return random.normal();
    }
  });
}

void fill_values(Request& request, Values pattern, Random& random) {
  const double level = 1 + random.uniform();
  request.v.fill([&](std::int64_t key, int, int column) -> double {
    switch (pattern) {
      case Values::normal: return random.normal();
      case Values::probes: return key == column * request.kv_len / 8 ? level : 0;
      case Values::constant: return level + column;
      case Values::large: return 10'000 * (1 + random.uniform());
      case Values::tiny: return 5e-5 * random.uniform();
      case Values::first_apart: return key == 0 ? -column : level;
    }
    return 0;
  });
}

void choose_options(Call& call, Random& random) {
  Options& options = call.semantics.options;
  options = {
      .causal = random.below(2) == 1,
      .window_left = one_of(random, {-1, -1, -1, 40}),
      .scale = one_of<std::optional<float>>(random, {std::nullopt, std::nullopt, 0.25F, -0.3F, 0.0F, 7.0F}),
      .softcap = one_of(random, {0.0F, 0.0F, 0.0F, 1.5F, 50.0F, 3000.0F}),
      .temperature_len = one_of(random, {0, 0, 0, 2, 30})};
  if (random.below(3) == 0) call.requests[0].slopes = {one_of(random, {0.7F, 1e-3F, -0.05F})};
  if (random.below(3) == 0) {
    options.sinks = {one_of(random, {0.3F, 9.0F, -60'000.0F, 95.0F})};
  } else if (random.below(2) == 0) {
    call.semantics.conventions.alibi_shift = AlibiShift::position;
  }
}

/// Hidden keys, keys that a large negative number masks, and biases that cancel a level common to the row.
void fill_bias(Request& request, Random& random) {
  const double masked = one_of(random, {-kInfinity, -1e4, -6e4, -30.0});
  const double level = one_of(random, {0.0, 0.0, 700.3, -5000.7});
  const double size = one_of(random, {0.0, 1.0, 20.0});
  request.bias = Tensor(any<Dtype>(random), request.q_len, 1, static_cast<int>(request.kv_len));
  request.bias.fill(
      [&](std::int64_t, int, int) { return random.below(3) == 0 ? masked : level + size * random.normal(); });
}

void quantise(Request& request, Random& random) {
  const Dtype dtype = one_of(random, {Dtype::e4m3, Dtype::e5m2});
  const auto descale = [&] {
    const double size = one_of(random, {1.0, 1.0, 0.004, 1e-5, 30.0});
    return std::vector{static_cast<float>(size * (0.5 + random.uniform()))};
  };
  request.k = request.k.as(dtype);
  request.v = request.v.as(dtype);
  const bool with_q = random.below(2) == 1;
  if (with_q) request.q = request.q.as(dtype);
  if (random.below(4) == 0) return;
  if (with_q) request.q_descale = descale();
  request.k_descale = descale();
  request.v_descale = descale();
}

}  // namespace

FlashModel any_model(Random& random) {
  const auto flip = [&] { return random.below(2) == 1; };
  return {.tile = one_of(random, {1, 4, 16, 64, 128}),
          .splits = one_of(random, {1, 1, 2, 7, 200}),
          .backwards = flip(),
          .normalise_first = flip(),
          .rounded_denominator = flip(),
          .truncating = flip(),
          .scale_q_first = flip(),
          .tanh_by_exp = flip(),
          .bias = random.below(3) - 1};
}

Hostile draw_hostile(Random& random, EnumSet<Step> steps, const HostileShape& shape) {
  const int size = one_of(random, {16, 16, 64});
  const Dtype dtype =
      shape.for_tensor_cores ? one_of(random, {Dtype::fp16, Dtype::bf16}) : any<Dtype>(random);
  Call call({1, 1, size, shape.for_tensor_cores ? size : 8}, dtype);
  const int keys = shape.keys ? *shape.keys : 1 + random.below(one_of(random, {3, 20, 300}));
  Request& request = call.add(2, keys);
  const auto scores = any<Scores>(random);
  const auto values = any<Values>(random);
  fill_scores(request, scores, random);
  fill_values(request, values, random);
  choose_options(call, random);
  FlashModel model = any_model(random);
  if (shape.fp8) quantise(request, random);
  if (steps.has(Step::fp8_weights)) model.normalise_first = false;
  if (shape.dense_mask) fill_bias(request, random);
  model.cubic_exp = random.below(3) == 0;
  call.semantics.arithmetic = {steps, model.splits == 1 ? model.tile : std::max(keys / model.splits, 1)};
  return {std::move(call), model,
          fmt::format("{}, {} keys, {} scores, {} values, {}", name_of(dtype), keys, name_of(scores),
                      name_of(values), model.text())};
}

int trials(int usual) {
  const char* asked = std::getenv("ATTNFUZZ_TRIALS");
  return asked != nullptr ? std::stoi(asked) : usual;
}

}  // namespace attnfuzz::oracle::test
