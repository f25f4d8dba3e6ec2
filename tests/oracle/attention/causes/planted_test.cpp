// The search for a cause names the mistakes that are planted in a model, singly and in pairs.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <set>

#include "oracle/attention/causes/hypothesis.hpp"
#include "tests/oracle/attention/causes/misread.hpp"
#include "tests/oracle/attention/hostile.hpp"

namespace attnfuzz::oracle::test {
namespace {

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
std::vector<FaultModel> plantable(const Call& call) {
  const OtherInputs other{"other_keys"};
  std::vector<FaultModel> faults =
      fault_models_for({{call.semantics, call.inputs(), call.rows}, call.outputs(), {&other, 1}});
  std::erase_if(faults, [](const FaultModel& fault) { return fault.aspect == Aspect::arithmetic; });
  // Any wrong log-sum-exp of a row or two is some offset away.
  if (call.requests.size() * call.semantics.heads.q < 3 && call.requests[0].q_len < 3)
    std::erase_if(faults, [](const FaultModel& fault) { return fault.number == Number::offset; });
  return faults;
}

double any_number(const FaultModel& fault, Random& random) {
  const int step = one_of(random, {1, 1, 2, 3, 5, 11}) * one_of(random, {-1, 1});
  if (fault.number == Number::none) return 0;
  if (fault.number == Number::factor)
    return fault.unit * std::pow(one_of(random, {1.1, 1.3, 1.9, 5.0}), step > 0 ? 1 : -1);
  if (fault.name == "last_keys_lost") return std::abs(step);
  if (fault.name == "key_limit") return 16 + step;
  if (fault.name.starts_with("window"))
    return fault.origin + (fault.origin + step > 0 ? step : std::abs(step));
  return fault.number == Number::offset ? 0.7 * step : step;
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
std::optional<Planting> plant_one(std::size_t at_once, std::uint64_t seed, Mistakes mistakes = {}) {
  Random random(2 * seed + at_once);
  Call call = any_call(random);
  Call other = call;
  for (Request& request : other.requests) fill_keys(request, false, random);
  std::vector<FaultModel> faults = plantable(call);
  while (mistakes.size() < at_once) {
    const FaultModel fault = faults[random.below(static_cast<int>(faults.size()))];
    mistakes[fault.name] = any_number(fault, random);
    std::erase_if(faults, [&](const FaultModel& one) { return one.aspect == fault.aspect; });
  }
  std::map<RowId, int> seen;
  int free_weights = 0;
  misread(call, mistakes, &other, [&](const RowId& id, std::int64_t, double score) {
    free_weights += score > -kInfinity && seen[id]++ > 0 ? 1 : 0;
    return score;
  });
  // No scale is fitted to so few.
  if (mistakes.contains("scale") && free_weights < 3) return std::nullopt;
  // On a single row a temperature is a scale, which then fits alone.
  const auto tempers = [](const auto& entry) { return entry.first.find("temperature") != std::string::npos; };
  if (mistakes.contains("scale") && std::any_of(mistakes.begin(), mistakes.end(), tempers) &&
      call.requests.size() == 1 && call.requests[0].q_len == 1)
    return std::nullopt;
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

TEST(Causes, APlantedMistakeIsFound) { plant(1, trials(150)); }
TEST(Causes, APlantedPairIsFound) { plant(2, trials(100)); }

TEST(Causes, PairsThatAreHardToFitAreFound) {
  const std::map<std::uint64_t, Mistakes> pairs{
      // Most of its wrong rows see one key, which says little of a scale.
      {1643, {{"scale", 0.76}, {"sinks_negated", 0}}},
      // Narrow windows that lie wholly past the row's own key.
      {2167, {{"mask_shift", 5}, {"window_left", 1}}},
      {3530, {{"mask_shift", 5}, {"window_left", 2}}},
      // Neither number gains alone.
      {1000657, {{"mask_shift", 11}, {"scale", 2}}},
      {1001485, {{"key_limit", 17}, {"mask_shift", 1}}},
      {1002360, {{"position_shift", 3}, {"window_left", 2}}},
      {3001844, {{"alibi_shift", 3}, {"temperature_shift", -3}}},
      // Peaked rows.
      {1001087, {{"no_softcap", 0}, {"scale", 2}}},
      {2002709, {{"scale", 2}, {"slopes_reversed", 0}}},
      {2003578, {{"kv_head_first", 0}, {"scale", 2}}},
      // One mistake bears on the other, or must not.
      {1000578, {{"alibi_before_cap", 0}, {"lse_shift_length_difference", 0}}},
      {3002805, {{"alibi_shift", -22}, {"position_shift", -11}}},
      {3000353, {{"mask_top_left", 0}, {"position_shift", 3}}},
      {1001055, {{"lse_shift_position", 0}, {"position_shift", 1}}},
      {1002732, {{"last_keys_lost", 2}, {"position_shift", 5}}}};
  for (const auto& [seed, mistakes] : pairs)
    EXPECT_TRUE(plant_one(2, seed, mistakes)) << seed << " is left out";
}

}  // namespace
}  // namespace attnfuzz::oracle::test
