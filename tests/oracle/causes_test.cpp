// Planted readings are named, and other faults are not given a cause.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <iostream>
#include <set>

#include "oracle/causes/reading.hpp"
#include "tests/oracle/hostile.hpp"
#include "tests/oracle/misread.hpp"

namespace attnfuzz::oracle::test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Key;

void fill_keys(Request& request, bool stripes, Random& random) {
  request.k.fill([&](std::int64_t, int, int) { return random.normal(); });
  request.v.fill([&](std::int64_t key, int, int column) {
    return !stripes ? random.normal() : key % 16 == column ? 1 : 0;
  });
}

Call any_call(Random& random) {
  const auto sometimes = [&] { return random.below(3) == 0; };
  const auto heads = one_of<Heads>(random, {{1, 1, 16, 16}, {2, 2, 32, 16}, {4, 2, 16, 24}, {6, 2, 16, 16}});
  Call call(heads, one_of(random, {Dtype::bf16, Dtype::bf16, Dtype::fp16, Dtype::fp32}));
  call.has_lse = random.below(2) == 0;
  Options& options = call.semantics.options;
  options = {.causal = !sometimes(),
             .alignment = random.below(6) == 0 ? Alignment::top_left : Alignment::bottom_right,
             .window_left = sometimes() ? 4 + random.below(12) : -1,
             .scale = sometimes() ? std::optional(0.4F) : std::nullopt,
             .softcap = sometimes() ? 2.5F : 0,
             .temperature_len = sometimes() ? 3 + random.below(4) : 0};
  if (!options.causal && sometimes()) options.window_right = 1 + random.below(3);
  for (int head = sometimes() ? 0 : heads.q; head < heads.q; ++head)
    options.sinks.push_back(static_cast<float>(1 + 3 * random.uniform()));
  const bool alibi = sometimes();
  const bool dense_mask = random.below(6) == 0;
  const bool stripes = random.below(4) == 0;
  const double gain = one_of(random, {1.0, 1.0, 3.0});
  for (int count = 1 + random.below(3); count > 0; --count) {
    const int q_len = 1 + random.below(one_of(random, {2, 10, 10}));
    Request& request = call.add(q_len, call.requests.empty() ? 24 + random.below(24) : 1 + random.below(30));
    request.q.fill([&](std::int64_t, int, int) { return gain * random.normal(); });
    fill_keys(request, stripes, random);
    for (int head = 0; head < heads.q && alibi; ++head)
      request.slopes.push_back(static_cast<float>(0.02 + 0.2 * random.uniform()));
    if (!dense_mask) continue;
    request.bias = Tensor(Dtype::fp32, q_len, heads.q, static_cast<int>(request.kv_len));
    request.bias.fill([&](std::int64_t, int, int) { return sometimes() ? -kInfinity : random.normal(); });
  }
  return call;
}

/// Only the names of what could be planted come from the oracle.
std::vector<Slip> plantable(const Call& call) {
  const OtherInputs other{"other_keys"};
  std::vector<Slip> slips =
      slips_for({{call.semantics, call.inputs(), call.rows}, call.outputs(), {&other, 1}});
  std::erase_if(slips, [](const Slip& slip) { return slip.aspect == Aspect::arithmetic; });
  // Any wrong log-sum-exp of a row or two is some offset away.
  if (call.requests.size() * call.semantics.heads.q < 3 && call.requests[0].q_len < 3)
    std::erase_if(slips, [](const Slip& slip) { return slip.number == Number::offset; });
  return slips;
}

double any_number(const Slip& slip, Random& random) {
  const int step = one_of(random, {1, 1, 2, 3, 5, 11}) * one_of(random, {-1, 1});
  if (slip.number == Number::none) return 0;
  if (slip.number == Number::factor)
    return slip.unit * std::pow(one_of(random, {1.1, 1.3, 1.9, 5.0}), step > 0 ? 1 : -1);
  if (slip.name == "last_keys_lost") return std::abs(step);
  if (slip.name == "key_limit") return 16 + step;
  if (slip.name.starts_with("window")) return slip.origin + (slip.origin + step > 0 ? step : std::abs(step));
  return slip.number == Number::offset ? 0.7 * step : step;
}

bool names(const Cause& cause, const Mistakes& mistakes) {
  const auto planted = [&](const Departure& departure) {
    const auto entry = mistakes.find(departure.name);
    return entry != mistakes.end() &&
           (!departure.fit || (departure.fit->low <= entry->second && entry->second <= departure.fit->high));
  };
  return cause.departures.size() == mistakes.size() &&
         std::all_of(cause.departures.begin(), cause.departures.end(), planted);
}

/// Whether `cause` has the model write exactly what it wrote: a mask shifted past all keys is no mask.
bool is_same_function(const Call& planted, const Call& other, const Cause& cause, const Mistakes& truth) {
  Mistakes mistakes;
  for (const auto& [name, fit] : cause.departures)
    mistakes[name] = !fit ? 0
                     : truth.contains(name) && fit->low <= truth.at(name) && truth.at(name) <= fit->high
                         ? truth.at(name)
                         : fit->value;
  Call again = planted;
  misread(again, mistakes, &other);
  const Heads& heads = planted.semantics.heads;
  for (std::size_t r = 0; r < again.requests.size(); ++r) {
    for (int n = 0; n < again.requests[r].q_len * heads.q * heads.v_size; ++n) {
      const auto at = [&](const Call& call) { return call.requests[r].out.at(0, 0, n); };
      if (at(again) != at(planted)) return false;
    }
    for (int n = 0; n < again.requests[r].q_len * heads.q && planted.has_lse; ++n) {
      if (again.requests[r].lse.at(0, 0, n) != planted.requests[r].lse.at(0, 0, n)) return false;
    }
  }
  return true;
}

std::string text_of(const Explanation& explanation) {
  std::string text;
  for (const Cause& cause : explanation.causes) text += "\n  cause: " + cause.text;
  for (const Cause& cause : explanation.consistent_with) text += "\n  consistent with: " + cause.text;
  return explanation.nearest ? text + "\n  nearest: " + explanation.nearest->text : text;
}

/// A mistake that changes nothing beyond the bounds cannot be found, nor one of a pair that the other one
/// hides.
bool is_hidden(const Call& planted, const Call& other, const Mistakes& mistakes, const std::string& name) {
  Mistakes rest = mistakes;
  rest.erase(name);
  Call without = planted;
  misread(without, rest, &other);
  const double roundoff = 8 * std::max(unit_roundoff(planted.semantics.out_dtype), 0x1p-14);
  for (std::size_t r = 0; r < planted.requests.size(); ++r) {
    const Request& a = planted.requests[r];
    const Request& b = without.requests[r];
    const int rows = static_cast<int>(a.q_len) * planted.semantics.heads.q;
    for (int n = 0; n < rows * planted.semantics.heads.v_size; ++n) {
      if (std::abs(a.out.at(0, 0, n) - b.out.at(0, 0, n)) > 2 * roundoff) return false;
    }
    for (int n = 0; n < rows && planted.has_lse; ++n) {
      if (a.lse.at(0, 0, n) != b.lse.at(0, 0, n) &&
          !(std::abs(a.lse.at(0, 0, n) - b.lse.at(0, 0, n)) < roundoff))
        return false;
    }
  }
  return true;
}

bool writes_only_zeros(const Call& call) {
  return std::all_of(call.requests.begin(), call.requests.end(), [&](const Request& request) {
    for (int n = 0; n < request.q_len * call.semantics.heads.q * call.semantics.heads.v_size; ++n) {
      if (request.out.at(0, 0, n) != 0) return false;
    }
    return true;
  });
}

std::string shape_of(const Call& call) {
  const Options& options = call.semantics.options;
  std::string text = fmt::format("{}, {} heads, lse {}, causal {}, window {} and {}, cap {}, rows by keys",
                                 name_of(call.semantics.out_dtype), call.semantics.heads.q, call.has_lse,
                                 options.causal, options.window_left, options.window_right, options.softcap);
  for (const Request& request : call.requests) text += fmt::format(" {}x{}", request.q_len, request.kv_len);
  return text;
}

struct Planting {
  Mistakes mistakes;
  bool first = false;
  bool renamed = false;
};

/// Plants what one seed draws and expects it among the causes. Nothing if the draw cannot show it.
std::optional<Planting> plant_one(std::size_t at_once, std::uint64_t seed,
                                  const std::set<std::string>& without = {}) {
  Random random(2 * seed + at_once);
  Call call = any_call(random);
  Call other = call;
  for (Request& request : other.requests) fill_keys(request, false, random);
  std::vector<Slip> slips = plantable(call);
  std::erase_if(slips, [&](const Slip& slip) { return without.contains(slip.name); });
  Mistakes mistakes;
  while (mistakes.size() < at_once) {
    const Slip slip = slips[random.below(static_cast<int>(slips.size()))];
    mistakes[slip.name] = any_number(slip, random);
    std::erase_if(slips, [&](const Slip& one) { return one.aspect == slip.aspect; });
  }
  std::map<RowId, int> seen;
  int free_weights = 0;
  misread(call, mistakes, &other, [&](const RowId& id, std::int64_t, double score) {
    free_weights += score > -kInfinity && seen[id]++ > 0 ? 1 : 0;
    return score;
  });
  // No scale is fitted to so few.
  if (mistakes.contains("scale") && free_weights < 3) return std::nullopt;
  const auto hidden = [&](const auto& entry) { return is_hidden(call, other, mistakes, entry.first); };
  if (!call.verdict().mismatch || writes_only_zeros(call) ||
      std::any_of(mistakes.begin(), mistakes.end(), hidden))
    return std::nullopt;

  const Explanation explanation = explain(call, &other);
  const std::vector<Cause>& causes = explanation.causes;
  auto found =
      std::find_if(causes.begin(), causes.end(), [&](const Cause& cause) { return names(cause, mistakes); });
  const bool named = found != causes.end();
  if (!named) {
    found = std::find_if(causes.begin(), causes.end(),
                         [&](const Cause& cause) { return is_same_function(call, other, cause, mistakes); });
  }
  const bool reported = found != causes.end();
  std::string planted;
  for (const auto& [name, number] : mistakes) planted += fmt::format(" {} {}", name, number);
  EXPECT_TRUE(reported) << "ATTNFUZZ_SEED=" << seed << ":" << planted << "\n  in " << shape_of(call)
                        << text_of(explanation);
  return Planting{mistakes, reported && found == causes.begin(), reported && !named};
}

/// ATTNFUZZ_SEED repeats one draw alone, and ATTNFUZZ_FIRST_SEED gives other draws.
void plant(std::size_t at_once, int count) {
  if (const char* seed = std::getenv("ATTNFUZZ_SEED")) {
    EXPECT_TRUE(plant_one(at_once, std::stoull(seed))) << "this draw is left out";
    return;
  }
  int tried = 0;
  int first = 0;
  int renamed = 0;
  std::set<std::string> kinds;
  const char* from = std::getenv("ATTNFUZZ_FIRST_SEED");
  for (std::uint64_t seed = from != nullptr ? std::stoull(from) : 0; tried < count; ++seed) {
    const std::optional<Planting> outcome = plant_one(at_once, seed);
    if (!outcome) continue;
    ++tried;
    first += outcome->first ? 1 : 0;
    renamed += outcome->renamed ? 1 : 0;
    for (const auto& entry : outcome->mistakes) kinds.insert(entry.first);
  }
  std::cout << fmt::format("{} planted, of {} kinds: {} first, {} under another name\n", tried, kinds.size(),
                           first, renamed);
  EXPECT_GE(10 * first, 9 * tried);
  EXPECT_GT(kinds.size(), 30U);
}

TEST(Causes, APlantedReadingIsFound) { plant(1, trials(150)); }
TEST(Causes, APlantedPairIsFound) { plant(2, trials(100)); }

/// The names make sure that a change to the draws does not quietly test other pairs.
TEST(Causes, PairsThatAreHardToFitAreFound) {
  const auto planted = [](std::uint64_t seed) {
    return plant_one(2, seed, {"last_keys_lost", "key_limit"}).value().mistakes;
  };
  // Most of its wrong rows see one key, which says little of a scale.
  EXPECT_THAT(planted(1643), ElementsAre(Key("scale"), Key("sinks_negated")));
  // Narrow windows that lie wholly past the row's own key.
  EXPECT_EQ(planted(2167), (Mistakes{{"mask_shift", 5}, {"window_left", 1}}));
  EXPECT_EQ(planted(3530), (Mistakes{{"mask_shift", 5}, {"window_left", 2}}));
}

/// Three ragged causal requests, longer than two tiles of 16.
Call ragged_call(Random& random, Dtype dtype = Dtype::bf16) {
  Call call({4, 2, 16, 16}, dtype);
  call.semantics.options.causal = true;
  call.has_lse = random.below(2) == 0;
  fill_normal(call.add(1, 33 + random.below(20)), random);
  fill_normal(call.add(24, 40), random);
  fill_normal(call.add(3, 4 + random.below(40)), random);
  return call;
}

TEST(Causes, OtherFaultsGetNone) {
  int failing = 0;
  for (int trial = 0; trial < trials(48); ++trial) {
    Random random(trial);
    Call call = ragged_call(random, kEvery<Dtype>.at(random.below(3)));
    const std::int64_t at = 1 + random.below(30);
    const double size = one_of(random, {0.02, 0.05, 1.0});
    const std::array<Meddling, 8> meddlings{
        [&](const RowId&, std::int64_t key, double s) { return key == at ? -kInfinity : s; },
        [&](const RowId&, std::int64_t key, double s) { return key / 16 == 1 ? -kInfinity : s; },
        [&](const RowId& id, std::int64_t key, double s) {
          return key >= call.requests[id.request].kv_len / 16 * 16 ? -kInfinity : s;
        },
        [&](const RowId& id, std::int64_t key, double s) {
          return id.row == at / 2 && key == 0 ? -kInfinity : s;
        },
        [&](const RowId& id, std::int64_t, double s) { return id.head == 1 ? s * (1 + size) : s; },
        [&](const RowId&, std::int64_t key, double s) { return key < 16 ? s + size : s; },
        [&](const RowId&, std::int64_t, double s) { return s + size * random.normal(); },
        [&](const RowId&, std::int64_t, double) { return -kInfinity; }};
    const std::size_t kind = trial % (meddlings.size() + 4);
    misread(call, {}, nullptr, kind < meddlings.size() ? meddlings.at(kind) : Meddling{});
    Tensor& out = call.requests[1].out;
    if (kind == 8) out.set(at / 2, 1, 3, NAN);
    if (kind == 9) out.fill([&](std::int64_t, int, int) { return random.normal(); });
    if (kind == 10)
      out.fill([&](std::int64_t row, int head, int c) { return out.at(row, head, c) * (1 + size); });
    if (kind == 11) out.set(3, 0, 0, out.at(3, 0, 0) + 1.2 * call.answers().at({1, 3, 0}).out[0].bound);
    if (!call.verdict().mismatch) continue;
    ++failing;
    const Explanation explanation = explain(call);
    // Last tiles that are lost can all end at one key, or be equally long.
    for (const Cause& cause : explanation.causes) {
      EXPECT_TRUE(kind == 2 && is_same_function(call, call, cause, {}))
          << "trial " << trial << text_of(explanation);
    }
    EXPECT_FALSE(kind >= 7 && explanation.nearest) << "trial " << trial << text_of(explanation);
  }
  std::cout << failing << " other faults\n";
  EXPECT_GT(failing, 36);
}

TEST(Causes, ADecodeThatLosesItsLastKeysIsNotCalledTopLeft) {
  Random random(1);
  Call call({4, 2, 16, 16}, Dtype::bf16);
  fill_normal(call.add(1, 35), random);
  misread(call, {}, nullptr,
          [](const RowId&, std::int64_t key, double s) { return key >= 32 ? -kInfinity : s; });
  const Explanation explanation = explain(call);
  EXPECT_EQ(
      text_of(explanation),
      "\n  cause: every request loses its last 3 keys\n  cause: no request is read past its first 32 keys");
}

TEST(Causes, LooserArithmeticIsOnlyConsistent) {
  for (const Step step : {Step::scaled_q, Step::tf32, Step::narrow_scores}) {
    Random random(1);
    Call call = ragged_call(random, step == Step::tf32 ? Dtype::fp32 : Dtype::bf16);
    for (Request& request : call.requests)
      request.q.fill([&](std::int64_t, int, int) { return 12 * random.normal(); });
    call.semantics.arithmetic.steps = {step};
    FlashModel{}.run(call);
    call.semantics.arithmetic.steps = {};
    ASSERT_TRUE(call.verdict().mismatch) << name_of(step);
    const Explanation explanation = explain(call);
    EXPECT_THAT(explanation.causes, IsEmpty()) << text_of(explanation);
    EXPECT_THAT(text_of(explanation), HasSubstr(fmt::format("the step \"{}\"", name_of(step))));
  }
}

TEST(Causes, AFittedScaleIsAnIntervalAndNeedsEnoughRows) {
  Random random(1);
  Call call = ragged_call(random);
  misread(call, {{"scale", 0.3}});
  const Departure::Fit fit = explain(call).causes.at(0).departures.at(0).fit.value();
  EXPECT_TRUE(0.29 < fit.low && fit.low < 0.3 && 0.3 < fit.high && fit.high < 0.31)
      << fit.low << " " << fit.high;

  // Any two weights are those of some scale.
  Call tiny({1, 1, 16, 16}, Dtype::bf16);
  tiny.has_lse = false;
  fill_normal(tiny.add(1, 2), random);
  misread(tiny, {}, nullptr,
          [](const RowId&, std::int64_t key, double s) { return key == 0 ? 1.7 * s + 0.4 : 1.7 * s; });
  ASSERT_TRUE(tiny.verdict().mismatch);
  EXPECT_THAT(explain(tiny).causes, IsEmpty());
}

TEST(Causes, WithoutOneTheErrorsAreLocatedAndTheWeightsSolved) {
  Random random(1);
  Call call({4, 4, 16, 64}, Dtype::fp16);
  call.semantics.options.causal = true;
  call.has_lse = false;
  fill_normal(call.add(2, 9), random);
  fill_normal(call.add(20, 40), random);
  misread(call, {}, nullptr, [](const RowId& id, std::int64_t key, double s) {
    return id.head % 2 == 1 && key >= 32 ? -kInfinity : s;
  });
  const Explanation explanation = explain(call);
  EXPECT_THAT(explanation.causes, IsEmpty());
  EXPECT_THAT(
      explanation.where,
      ElementsAre(HasSubstr("of 5,632 elements"), "in request 1; rows 12 to 19; heads 1 and 3; every column",
                  "errors begin with the rows that reach key 32, the edge of a tile of up to 32"));
  for (std::size_t head = 0; head < 4; ++head) {
    for (std::size_t row = 0; row < 22; ++row)
      EXPECT_EQ(explanation.by_head.at(head, row) > 1, head % 2 == 1 && row >= 14);
  }
  EXPECT_THAT(explanation.by_column.lines, Contains("request 1, row 12, head 1"));
  const Weights& weights = explanation.weights.value();
  ASSERT_EQ(weights.actual.size(), 40U);
  EXPECT_GT(weights.expected[32], 0.004);
  EXPECT_NEAR(weights.actual[32], 0, 1e-3);
  EXPECT_NEAR(weights.actual[5], weights.expected[5] / (1 - weights.expected[32]), 1e-3);
}

}  // namespace
}  // namespace attnfuzz::oracle::test
