// Puts the steps by which an attention case is shrunk in order, and applies them to its calls.
#include <algorithm>
#include <map>
#include <memory>

#include "problem/attention/features_used.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"
#include "properties/attention/shrink/simpler_options.hpp"
#include "properties/attention/shrink/simpler_placement.hpp"
#include "properties/attention/shrink/simpler_sizes.hpp"
#include "properties/attention/shrink/stage_edits.hpp"

namespace attnfuzz::attention {
namespace {

/// The first few of revealing_values() are tried on a single head.
constexpr std::size_t kRevealingTries = 3;

/// A step that keeps the failure may cost a new worker or a compilation, so these make many changes at once.
void leaps(const Call& call, const Contract& contract, Edits& edits) {
  using enum Feature;
  constexpr Features kOfLengths{empty_requests, empty_batch, several_requests, rows_without_keys};
  constexpr std::size_t kFewestToLeap = 3;
  Features removable = features_used(call) - kOfLengths - contract.always - Features{packed};
  if (!contract.has(packed)) removable.set(paged, false);
  if (removable.members().size() < kFewestToLeap) return;
  const Features of_placement = removable - kMathFeatures - Features{paged, far_offsets};
  for (const auto& [features, one_head] :
       {std::pair{removable, true}, {removable - Features{gqa}, false}, {of_placement, false}}) {
    edits.emplace_back([features, one_head](Call& c) {
      for (const Feature feature : features.members()) remove_feature(c, feature);
      if (!one_head) return;
      c.heads.q = c.heads.kv = 1;
      c.values = {};
    });
  }
}

/// A slight fault may show in one head of many only by luck, which would make it seem to need them.
void one_head_with_revealing_values(const Call& call, Edits& edits) {
  for (std::size_t kind = 0; kind < kRevealingTries && call.heads.q > 1; ++kind) {
    edits.emplace_back([kind](Call& c) {
      c.heads.q = c.heads.kv = 1;
      c.values = revealing_values(c).at(kind);
    });
  }
}

Edits call_edits(const Call& call, const Contract& contract) {
  Edits edits;
  Edits last_resorts;
  drop_requests(call, edits, last_resorts);
  leaps(call, contract, edits);
  fewer_heads(call, contract, edits);
  for (const Feature feature : features_used(call).members()) {
    // Removing the first two would make requests longer, and drop_requests() covers the third.
    if (feature == Feature::empty_requests || feature == Feature::empty_batch ||
        feature == Feature::several_requests)
      continue;
    edits.emplace_back([feature](Call& c) { remove_feature(c, feature); });
    // With one key, a wrong score shows only through one of these. A second key is the simpler way to show
    // it.
    if ((feature != Feature::sinks && feature != Feature::lse) || extents_of(call).max_kv_len != 1) continue;
    last_resorts.emplace_back([feature](Call& c) {
      remove_feature(c, feature);
      for (Request& request : c.requests) request.kv_len += request.kv_len == 1 ? 1 : 0;
    });
  }
  shorter_requests(call, contract, edits, last_resorts);
  simpler_options(call, contract, edits);
  simpler_fp8(call, edits);
  simpler_stages(call, contract, edits);
  simpler_values(call, edits);
  simpler_mask(call, edits);
  simpler_pages(call, contract, edits);
  simpler_layouts(call, contract, edits);
  one_head_with_revealing_values(call, edits);
  edits.insert(edits.end(), last_resorts.begin(), last_resorts.end());
  if (features_used(call).has_all({Feature::far_offsets, Feature::paged})) {
    for (std::size_t i = 0, count = edits.size(); i < count; ++i)
      edits.push_back(keeping_pages_far(edits[i]));
  }
  return edits;
}

void renumber_sequences(Case& c) {
  std::map<int, int> numbers;
  const auto renumber = [&](int& sequence) {
    sequence = numbers.try_emplace(sequence, static_cast<int>(numbers.size())).first->second;
  };
  for (Call& call : c.calls) {
    for (Request& request : call.requests) renumber(request.sequence);
  }
  for (Call& call : c.calls) {
    for (Request& request : call.requests) {
      if (request.prefix) renumber(request.prefix->sequence);
    }
  }
}

}  // namespace

std::vector<CaseEdit> simpler_cases(const Case& c, const Contract& contract) {
  std::vector<CaseEdit> edits;
  // An accuracy case needs all its calls, and they are already plain.
  if (c.accuracy) return edits;
  const auto count = std::ssize(c.calls);
  for (std::ptrdiff_t i = 0; count > 1 && i < count; ++i)
    edits.emplace_back([i](Case& d) { d.calls = {d.calls[i]}; });
  for (std::ptrdiff_t i = 0; count > 2 && i < count; ++i)
    edits.emplace_back([i](Case& d) { d.calls.erase(d.calls.begin() + i); });

  // Each edit is tried on all calls together, in case they must stay alike, and then on one call at a time.
  const auto shared = std::make_shared<const Contract>(contract);
  std::vector<CaseEdit> singly;
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    for (const CallEdit& edit : call_edits(c.calls[i], contract)) {
      const auto over = [edit, shared](std::ptrdiff_t first, std::ptrdiff_t calls) {
        return [=](Case& d) {
          for (Call& call : std::span(d.calls).subspan(first, calls)) {
            edit(call);
            round_to_multiples(call, *shared);
            repair(call);
            align_mask(*shared, call);
          }
          share_pools(d);
        };
      };
      edits.emplace_back(over(0, count));
      if (count > 1) singly.emplace_back(over(i, 1));
    }
  }
  edits.insert(edits.end(), singly.begin(), singly.end());
  edits.emplace_back(renumber_sequences);
  return edits;
}

}  // namespace attnfuzz::attention
