#include <algorithm>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/shrink/edits.hpp"

namespace attnfuzz::attention {
namespace {

Case draw_graph_replay(Choices& choices, const Contract& contract, Size largest) {
  // A stride that gives far offsets in one replay could exceed the span limit in another.
  Contract near = contract;
  near.features.set(Feature::far_offsets, false);
  Case c{{draw_small_call(choices, near, largest)}};
  c.calls.front().placement.launch = Launch::graph;
  // Padding that aligns a tree's rows for one replay's lengths would not for another's.
  if (c.calls.front().has_tree()) c.calls.front().placement.mask = {};
  for (int replays = choices.between(1, 3); replays > 0; --replays) {
    Call next = c.calls.front();
    const Size size = draw_size(choices, std::min(largest, Size::medium));
    // A mask, or a dense tensor that its requests must fill, cannot change its lengths in place.
    if (near.form == Form::thd || (near.lengths.empty() && !next.mask))
      draw_lengths(choices, near, size, next);
    conform(next, near);
    draw_values(choices, next);
    if (next.placement.paging) draw_pages(choices, near, next);
    c.calls.push_back(std::move(next));
  }
  share_pools(c);
  return c;
}

}  // namespace

extern const Property kGraphReplay{"graph-replay",
                                   "a captured graph is right after lengths and tables change in place",
                                   2,
                                   {Feature::graph},
                                   draw_graph_replay};

}  // namespace attnfuzz::attention
