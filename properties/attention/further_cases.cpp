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
constexpr std::int64_t kProbeBudget = std::int64_t{1} << 26;

/// A case with more work than this is large enough to tell hypotheses apart by itself.
constexpr std::int64_t kMostAlikeWork = std::int64_t{1} << 28;

/// Adds rows and keys to each request of one call, and changes nothing else.
Case longer(Case c, int index, int rows, int keys) {
  Call& changed = c.calls[index];
  for (Request& request : changed.requests) {
    request.q_len += rows;
    request.kv_len += keys;
  }
  repair(changed);
  share_pools(c);
  return c;
}

/// Many hypotheses fit a small shrunk case. These larger cases rule out the ones that fit only by chance.
void add_alike(const Case& failing, int index, const CanRun& can_run, std::vector<FurtherCase>& cases) {
  const Call& call = failing.calls[index];
  struct Change {
    int rows;
    int keys;
    int window;
    std::optional<Values> values;
  };
  const std::uint32_t seed = call.values.seed + 1;
  if (work_of(failing) > kMostAlikeWork) return;
  for (const Change& change :
       {Change{6, 29, 0},
        {17, 70, 7, Values{seed}},
        {3, 41, 7, Values{.seed = seed, .scores = ScorePattern::flat, .v = ValuePattern::stripes}}}) {
    for (const auto& [rows, keys] : {std::pair{change.rows, change.keys}, {0, change.keys}, {0, 0}}) {
      Case c = longer(failing, index, rows, keys);
      Call& changed = c.calls[index];
      changed.values = change.values.value_or(changed.values);
      for (int* window : {&changed.options.window_left, &changed.options.window_right}) {
        if (*window >= 0 && *window < limits::kLength) *window += change.window;
      }
      if (c == failing || !can_run(c)) continue;
      cases.push_back({Purpose::alike, std::move(c)});
      break;
    }
  }
}

/// Probes first where the case's own probes are, and then from both ends of the longest request inwards.
void add_probes(const Case& failing, int index, const CanRun& can_run, std::vector<FurtherCase>& cases) {
  const Call& call = failing.calls[index];
  const int size = call.heads.v_size;
  // If V is part of K, then changing V could also change the weights.
  if (call.v_in_k && scores_use_latent(call.values)) return;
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
  for (const int block : chosen) {
    Case c = failing;
    Values& values = c.calls[index].values;
    values.v = ValuePattern::probe;
    values.v_gain = 1;
    values.probes = {size * block};
    if (can_run(c)) cases.push_back({Purpose::probe, std::move(c)});
  }
}

}  // namespace

std::vector<FurtherCase> further_cases(const Case& c, int index, const Contract& /*contract*/,
                                       const CanRun& can_run) {
  std::vector<FurtherCase> cases;
  add_alike(c, index, can_run, cases);
  add_probes(c, index, can_run, cases);
  return cases;
}

}  // namespace attnfuzz::attention
