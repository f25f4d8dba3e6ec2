#include <fmt/core.h>

#include "oracle/attention/causes/hypothesis.hpp"

namespace attnfuzz::oracle {

std::vector<FaultModel> chunk_and_tree_faults(const Evidence& call) {
  std::vector<FaultModel> faults;
  const int chunk = call.problem.semantics.options.chunk;
  if (call.has_tree) {
    faults.push_back(
        {.name = "no_tree",
         .aspect = Aspect::dense_mask,
         .text = "the tree is left out, and each node sees all before it, as in a chain",
         .on_edges = [](const Site& site, Edges& edges) { edges.last = std::min(edges.last, site.own()); },
         .on_rule = [](const Site&, RowRule& rule) { rule.bias_gain = 0; }});
    faults.push_back({.name = "no_tree_or_causal",
                      .aspect = Aspect::dense_mask,
                      .text = "the tree is left out, and each node sees all others",
                      .on_call = [](Semantics& s) { s.options.causal = false; },
                      .on_rule = [](const Site&, RowRule& rule) { rule.bias_gain = 0; }});
  }
  if (chunk == 0) return faults;
  faults.push_back(
      {"no_chunk", Aspect::chunk, "the chunks are left out", [](Semantics& s) { s.options.chunk = 0; }});
  faults.push_back({.name = "chunk_as_window",
                    .aspect = Aspect::chunk,
                    .text = fmt::format("the chunk slides with each row, as a window of {} keys does", chunk),
                    .on_edges = [=](const Site& site, Edges& edges) {
                      edges = {std::max(edges.first, site.own() - (chunk - 1)), edges.last};
                    }});
  faults.push_back({.name = "chunk_at_row",
                    .aspect = Aspect::chunk,
                    .text = "the chunk takes the row's index in its request for the position",
                    .on_edges = [](const Site& site, Edges& edges) { edges.in_chunk = site.id.row; }});
  faults.push_back(
      {.name = "chunk_shift",
       .aspect = Aspect::chunk,
       .on_edges = [](const Site& site, Edges& edges) { edges.in_chunk = site.own() + site.steps(); },
       .number = Number::position,
       .describe = [](double by) { return fmt::format("the chunk takes each row's position {:+}", by); }});
  return faults;
}

}  // namespace attnfuzz::oracle
