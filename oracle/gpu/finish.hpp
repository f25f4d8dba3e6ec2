// The kernel that adds up each row's segments, and stores its answers or counts its verdict.
#pragma once

#include "oracle/gpu/threads.hpp"

namespace attnfuzz::oracle::gpu {

/// One of kFinishLanes threads for a row.
template <class On>
ORACLE_DEVICE Summary finish_row(const Round& round, std::int64_t slot, int part) {
  const Tables& tables = round.tables;
  const Scratch& scratch = round.scratch;
  const RowBlock block = round.blocks[slot / kTileRows];
  const std::int64_t in_block = slot % kTileRows;
  if (in_block >= block.rows) return {};
  const Query& query = scratch.queries[slot];
  const RowId id = query.id;
  const Place place = (block.first_row + in_block) / tables.heads.group() * tables.heads.q + id.head;
  for (int n = 0; n < tables.left_out_count; ++n) {
    if (tables.left_out[n] == place) return {};
  }
  const RequestEntry& request = tables.requests[id.request];

  Normalised row = scratch.normalised[slot];
  for (std::int64_t n = 0; n < block.segments() * kWarps; ++n)
    row.bound.add(scratch.part_sums[block.first_segment * kThreads + n * kLanes + in_block]);
  row.bound.add_sink(std::exp(query.rule.sink - row.softmax.max) * row.share, query.rule.sink);
  const WeighedRow weighed = weighed_row(request.setting.conventions, query.rule, row.softmax, row.bound);

  const int size = tables.heads.v_size;
  Tally tally;
  const auto give = [&](int place_in_row, const Element& element, const TensorView& got, int column) {
    if (round.answers != nullptr) {
      round.answers[slot * (size + 1) + place_in_row] = element;
    } else if (got.data != nullptr) {
      count_in(tally, element, got.at(id.row, id.head, column));
    }
  };
  const TensorView out = request.outputs.out;
  for (int c = part; c < size; c += kFinishLanes) {
    Pair sum{0, 0};
    for (std::int64_t s = block.first_segment; s < block.first_segment + block.segments(); ++s) {
      const Pair more = scratch.parts[(s * kTileRows + in_block) * tables.width() + c];
      sum = {sum.value + more.value, sum.size + more.size};
    }
    give(c, weighed.output(sum.value, sum.size), out, c);
  }
  if (part == 0) give(size, weighed.lse, request.outputs.lse, 0);
  return {tally, tally.wrong > 0 ? place : kNoPlace};
}

template <class On>
ORACLE_DEVICE void finish(const Round& round) {
  const std::int64_t thread = On::block() * kThreads + On::thread();
  const Summary own = finish_row<On>(round, thread / kFinishLanes, On::thread() % kFinishLanes);
  const Summary summary = Threads<On>::across(kLanes, own, [](Summary a, const Summary& b) {
    return Summary{a.tally += b.tally, std::min(a.first_wrong, b.first_wrong)};
  });
  if (Threads<On>::lane() == 0 && round.summary != nullptr) On::merge(*round.summary, summary);
}

}  // namespace attnfuzz::oracle::gpu
