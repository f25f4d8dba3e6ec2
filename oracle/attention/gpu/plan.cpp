#include "oracle/attention/gpu/plan.hpp"

#include <utility>

namespace attnfuzz::oracle::gpu {
namespace {

KeyRange panels_of(const KeyRange& keys) {
  return keys.empty() ? KeyRange{} : KeyRange{keys.begin / kTileColumns, ceil_div(keys.end, kTileColumns)};
}

class Planner {
 public:
  Planner(Plan& plan, const Heads& heads, std::int64_t round_bytes)
      : plan_(plan), heads_(heads), round_bytes_(round_bytes) {}

  /// Adds the tokens [begin, end), which must belong to one request.
  void add_request(std::int64_t begin, std::int64_t end) {
    const int group = heads_.group();
    std::vector<RowBlock> blocks;
    for (std::int64_t row = begin * group; row < end * group; row += kTileRows) {
      const std::int64_t rows = std::min<std::int64_t>(kTileRows, end * group - row);
      KeyRange keys;
      for (std::int64_t token = row / group; token <= (row + rows - 1) / group; ++token)
        keys = hull(keys, plan_.tokens[token].keys);
      blocks.push_back({.first_row = row, .rows = static_cast<int>(rows), .panels = panels_of(keys)});
    }
    for (int kv_head = 0; kv_head < heads_.kv; ++kv_head) {
      for (const RowBlock& block : blocks) add_block({plan_.tokens[begin].request, kv_head}, block);
    }
  }

 private:
  void add_block(const KeySet& empty_set, RowBlock block) {
    if (plan_.rounds.empty()) plan_.rounds.emplace_back();
    Counts counts = plan_.rounds.back();
    const bool goes_on = counts.key_sets > 0 && plan_.key_sets.back().request == empty_set.request &&
                         plan_.key_sets.back().kv_head == empty_set.kv_head;
    KeySet set = goes_on ? plan_.key_sets.back() : empty_set;
    if (!goes_on) {
      set.first_panel = counts.panels;
      ++counts.key_sets;
    }
    set.panels = hull(set.panels, block.panels);
    counts.panels = set.first_panel + set.panels.size();
    block.key_set = counts.key_sets - 1;
    block.first_stretch = std::exchange(counts.stretches, counts.stretches + block.stretches());
    block.first_segment = std::exchange(counts.segments, counts.segments + block.segments());
    block.first_pair = std::exchange(counts.pairs, counts.pairs + block.rows * block.keys());
    if (counts.blocks++ > 0 && scratch_bytes(heads_, counts) > round_bytes_) {
      plan_.rounds.emplace_back();
      return add_block(empty_set, block);
    }
    (goes_on ? plan_.key_sets.back() : plan_.key_sets.emplace_back()) = set;
    plan_.blocks.push_back(block);
    plan_.rounds.back() = counts;
  }

  Plan& plan_;
  const Heads& heads_;
  std::int64_t round_bytes_;
};

}  // namespace

std::int64_t scratch_bytes(const Heads& heads, const Counts& counts) {
  Scratch scratch;
  std::int64_t bytes = 0;
  for_each_array(scratch, {heads}, counts, [&](auto* array, std::int64_t length) {
    bytes += length * static_cast<std::int64_t>(sizeof *array);
  });
  return bytes;
}

Plan plan_for(const Problem& problem, std::int64_t round_bytes) {
  const Semantics& semantics = problem.semantics;
  Plan plan;
  std::size_t tokens = 0;
  for (const RowRange& range : problem.rows) tokens += range.end - range.begin;
  plan.tokens.reserve(tokens);
  plan.blocks.reserve(tokens * semantics.heads.q / kTileRows + problem.requests.size() * semantics.heads.kv);
  for (const RowRange& range : problem.rows) {
    const RequestInputs& request = problem.requests[range.request];
    for (std::int64_t row = range.begin; row < range.end; ++row) {
      const std::int64_t own = position(semantics.options, request, row);
      plan.tokens.push_back({range.request, row, visible(semantics.options, request, row), own,
                             temperature_factor(semantics.options, own),
                             lse_slopes(semantics, request, row)});
    }
  }
  Planner planner(plan, semantics.heads, round_bytes);
  for (std::int64_t begin = 0, end = 1; end <= std::ssize(plan.tokens); ++end) {
    if (end == std::ssize(plan.tokens) || plan.tokens[end].request != plan.tokens[begin].request)
      planner.add_request(std::exchange(begin, end), end);
  }
  for (const Counts& counts : plan.rounds) {
    for (const auto count : {&Counts::key_sets, &Counts::panels, &Counts::blocks, &Counts::stretches,
                             &Counts::segments, &Counts::pairs})
      plan.most.*count = std::max(plan.most.*count, counts.*count);
  }
  return plan;
}

}  // namespace attnfuzz::oracle::gpu
