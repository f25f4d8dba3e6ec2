// Changes to a call that generators, the shrinker and triage share.
#pragma once

#include "problem/attention/contract.hpp"
#include "problem/feature.hpp"

namespace attnfuzz::attention {

/// Makes slopes, sinks, pages and layouts consistent again after a change of lengths, heads or form.
void repair(Call& call);

/// Changes as little else as it can. Removing `packed` does nothing, because no layout is simpler.
void remove_feature(Call& call, Feature feature);
void remove_feature(Case& c, Feature feature);

/// Renumbers the pages in use from `first`, keeping their order and their sharing, and leaves one page to
/// spare.
void compact_pages(Call& call, int first);

/// Gives the replays of each graph the largest of their pools, since they share one.
void share_pools(Case& c);

}  // namespace attnfuzz::attention
