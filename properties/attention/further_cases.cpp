// The cases that the search for a cause runs besides a failing one.
#include <algorithm>

#include "problem/attention/shapes.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"

namespace attnfuzz::attention {
namespace {

/// One probe run reads as many keys as V has columns. The budget sets the number of runs, within this range.
constexpr std::int64_t kFewestProbes = 2;
constexpr std::int64_t kMostProbes = 32;
constexpr int kLongRow = 2048;
constexpr std::size_t kMostCensuses = 8;
constexpr std::int64_t kProbeBudget = std::int64_t{1} << 26;

/// The longer cases have at most this much work together, and so do the contrasting ones.
constexpr std::int64_t kMostFurtherWork = std::int64_t{1} << 30;
/// A worker keeps every further call's tensors, so a case with more elements of K than this gets none.
constexpr std::int64_t kMostKeptElements = std::int64_t{1} << 25;

/// Adds rows and keys to each request of one call, and changes nothing else.
Case longer(Case c, int index, int rows, int keys, const Contract& contract) {
  Call& changed = c.calls[index];
  for (Request& request : changed.requests) {
    request.q_len += rows;
    request.kv_len += keys;
  }
  round_to_multiples(changed, contract);
  repair(changed);
  share_pools(c);
  return c;
}

/// Many hypotheses fit a small shrunk case. These larger cases rule out the ones that fit only by chance.
void add_alike(const Case& failing, int index, const Contract& contract, const CanRun& can_run,
               std::vector<FurtherCase>& cases) {
  const Call& call = failing.calls[index];
  struct Change {
    int rows;
    int keys;
    int window;
    std::optional<Values> values;
  };
  const std::uint32_t seed = call.values.seed + 1;
  const bool is_square = contract.lengths.has(LengthRule::q_equals_kv);
  std::int64_t work = 0;
  for (const Change& change :
       {Change{6, 29, 0},
        {17, 70, 7, Values{seed}},
        {3, 41, 7, Values{.seed = seed, .scores = ScorePattern::flat, .v = ValuePattern::stripes}}}) {
    // A fault may need a single row, or a certain number of keys, so each length also changes alone.
    for (const auto& [rows, keys] :
         {std::pair{0, change.keys}, {change.rows, change.keys}, {change.rows / 2, 0}, {0, 0}}) {
      Case c = longer(failing, index, is_square && rows > 0 ? keys : rows, keys, contract);
      Call& changed = c.calls[index];
      changed.values = change.values.value_or(changed.values);
      // On a long row, only probes show a few keys.
      if (!change.values && extents_of(changed).max_kv_len > kLongRow)
        changed.values = revealing_values(changed).at(kProbesAtTheEnd);
      for (int* window : {&changed.options.window_left, &changed.options.window_right}) {
        if (*window >= 0 && *window < limits::kLength) *window += change.window;
      }
      work += work_of(c);
      if (c != failing && work <= kMostFurtherWork && can_run(c))
        cases.push_back({Purpose::alike, std::move(c)});
    }
  }
}

/// Probes first where the case's own probes are, and then from both ends of the longest request inwards.
void add_probes(const Case& failing, int index, const CanRun& can_run, std::vector<FurtherCase>& cases) {
  const Call& call = failing.calls[index];
  const int size = call.heads.v_size;
  const int blocks = (extents_of(call).max_kv_len + size - 1) / size;
  const std::int64_t most = std::clamp(kProbeBudget / (work_of(failing) + 1), kFewestProbes, kMostProbes);
  std::vector<int> chosen;
  const auto choose = [&](int block) {
    const bool is_new = std::find(chosen.begin(), chosen.end(), block) == chosen.end();
    if (is_new && block >= 0 && block < blocks && std::ssize(chosen) < most) chosen.push_back(block);
  };
  for (const int key : call.values.probes) {
    choose(key / size);
    choose(key / size + 1);
  }
  for (int n = 0; n < most; ++n) choose(n % 2 == 0 ? blocks - 1 - n / 2 : n / 2);
  for (const Purpose purpose : {Purpose::probe, Purpose::census}) {
    // If V is part of K, then changing V could also change the weights.
    if (purpose == Purpose::probe && call.v_in_k && scores_use_latent(call.values)) continue;
    if (purpose == Purpose::census) chosen.resize(std::min(chosen.size(), kMostCensuses));
    for (const int block : chosen) {
      Case c = failing;
      Values& values = c.calls[index].values;
      if (purpose == Purpose::census) values = {.seed = values.seed, .scores = ScorePattern::flat};
      values.v = ValuePattern::probe;
      // One key's weight in a long row would be subnormal in fp16.
      values.v_gain = blocks * size > kLongRow ? 128 : 1;
      values.probes = {size * block};
      if (can_run(c)) cases.push_back({purpose, std::move(c)});
    }
  }
}

/// Each changes one thing that an overflow could depend on.
void add_contrasts(const Case& failing, int index, const Contract& contract, const CanRun& can_run,
                   std::vector<FurtherCase>& cases) {
  std::int64_t work = 0;
  const auto add = [&](const std::function<void(Call&)>& change) {
    Case c = failing;
    change(c.calls[index]);
    round_to_multiples(c.calls[index], contract);
    repair(c.calls[index]);
    work += work_of(c);
    if (c != failing && work <= kMostFurtherWork && can_run(c))
      cases.push_back({Purpose::contrast, std::move(c)});
  };
  for (const float factor : {0x1p-8F, 0.5F, 0.875F}) {
    add([=](Call& call) { call.values.score_gain *= factor; });
    add([=](Call& call) { call.values.v_gain *= factor; });
  }
  add([](Call& call) {
    for (Request& request : call.requests)
      request.kv_len = std::max(request.kv_len / 2, std::min(request.q_len, request.kv_len));
  });
  add([](Call& call) {
    if (call.options.scale.value_or(1) <= 0) call.options.scale = 0.125F;
  });
}

}  // namespace

std::vector<FurtherCase> further_cases(const Case& c, int index, const Contract& contract,
                                       const CanRun& can_run) {
  std::vector<FurtherCase> cases;
  const Call& call = c.calls[index];
  if (extents_of(call).kv_rows * call.heads.kv * call.heads.qk_size > kMostKeptElements) return cases;
  add_alike(c, index, contract, can_run, cases);
  add_probes(c, index, can_run, cases);
  add_contrasts(c, index, contract, can_run, cases);
  return cases;
}

}  // namespace attnfuzz::attention
