// Changes to a call that generators, the shrinker and triage share.
#pragma once

#include "problem/attention/call.hpp"
#include "problem/attention/contract.hpp"
#include "problem/feature.hpp"

namespace attnfuzz::attention {

/// After a change of lengths, heads or form: brings slopes, sinks, pages and layouts back into agreement with
/// them.
void repair(Call& call);

/// Changes as little else as it can. Packed K and V have nothing simpler to become, and stay.
void remove_feature(Call& call, Feature feature);
void remove_feature(Case& c, Feature feature);

/// Renumbers the pages in use from `first`, keeping their order and their sharing, and leaves one page to
/// spare.
void compact_pages(Call& call, int first);

/// Gives the replays of each graph the largest of their pools, since they share one.
void share_pools(Case& c);

}  // namespace attnfuzz::attention
