// Divides a problem into rounds that fit in the GPU oracle's scratch memory.
#pragma once

#include <vector>

#include "oracle/attention/gpu/round.hpp"

namespace attnfuzz::oracle::gpu {

/// The sizes of one round. round.hpp defines the terms.
struct Counts {
  std::int64_t key_sets = 0;
  std::int64_t panels = 0;
  std::int64_t blocks = 0;
  std::int64_t stretches = 0;
  std::int64_t segments = 0;
  std::int64_t pairs = 0;
};

/// Calls `visit(array, length)` for each array of the scratch memory that grows with the counts.
template <class Visit>
void for_each_array(Scratch& scratch, const Tables& tables, const Counts& counts, const Visit& visit) {
  const std::int64_t keys = counts.panels * kTileColumns;
  const std::int64_t slots = counts.blocks * kTileRows;
  visit(scratch.k, keys * tables.depth());
  visit(scratch.v, keys * tables.width());
  visit(scratch.k_facts, keys);
  visit(scratch.v_facts, keys);
  visit(scratch.q, slots * tables.depth());
  visit(scratch.queries, slots);
  visit(scratch.normalised, slots);
  visit(scratch.scores, counts.pairs);
  visit(scratch.parts, counts.segments * kTileRows * tables.width());
  visit(scratch.part_sums, counts.segments * kThreads);
  visit(scratch.stretch_owners, counts.stretches);
  visit(scratch.segment_owners, counts.segments);
  visit(scratch.masses, counts.stretches * kThreads);
}

std::int64_t scratch_bytes(const Heads& heads, const Counts& counts);

struct Plan {
  std::vector<Token> tokens;
  /// The key sets and blocks of all rounds, concatenated in order.
  std::vector<KeySet> key_sets;
  std::vector<RowBlock> blocks;
  std::vector<Counts> rounds;
  Counts most;  ///< The maximum of each count over all rounds.
};

/// No round needs more scratch memory than `round_bytes`, unless it has only one block.
Plan plan_for(const Problem& problem, std::int64_t round_bytes);

}  // namespace attnfuzz::oracle::gpu
