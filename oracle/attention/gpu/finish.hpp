// The kernel that adds up each row's segments, and stores the answers or compares the output with them.
#pragma once

#include "oracle/attention/gpu/threads.hpp"

namespace attnfuzz::oracle::gpu {

/// One thread's share of a row.
struct RowPart {
  Tally tally;
  RowErrors errors;
  Place place = kNoPlace;  ///< It stays kNoPlace for a slot without a row, or a row that is left out.
  const Setting* setting = nullptr;
  double largest_weight = 1;
};

/// Finishes the columns of a row that belong to thread `part` of its kFinishLanes threads.
template <class On>
ORACLE_DEVICE RowPart finish_row(const Round& round, std::int64_t slot, int part) {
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
  RowErrors errors;
  const double out_roundoff = roundoff(request.setting.out, request.setting.arithmetic);
  const TensorView out = request.outputs.out;
  constexpr int kAtOnce = kLanes / kFinishLanes;
  for (int first = part; first < size; first += kLanes) {
    float got[kAtOnce] = {};
    if (round.answers == nullptr) load_columns(out, id.row, id.head, first, kFinishLanes, size, got);
    Pair sums[kAtOnce] = {};
    for (std::int64_t s = block.first_segment; s < block.first_segment + block.segments(); ++s) {
      ORACLE_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const Pair more =
            scratch
                .parts[(s * kTileRows + in_block) * tables.width() + first + std::int64_t{n} * kFinishLanes];
        sums[n] = {sums[n].value + more.value, sums[n].size + more.size};
      }
    }
    ORACLE_UNROLL
    for (int n = 0; n < kAtOnce; ++n) {
      const int column = first + n * kFinishLanes;
      if (column >= size) continue;
      const Element element = weighed.output(sums[n].value, sums[n].size);
      if (round.answers == nullptr) {
        count_in(tally, element, got[n]);
        errors.add(element, got[n], out_roundoff);
      } else {
        round.answers[slot * (size + 1) + column] = element;
      }
    }
  }
  if (part == 0 && round.answers != nullptr) round.answers[slot * (size + 1) + size] = weighed.lse;
  if (part == 0 && request.outputs.lse.data != nullptr)
    count_lse_in(tally, weighed.lse, request.outputs.lse.at(id.row, id.head, 0));
  return {tally, errors, place, &request.setting, row.bound.largest_weight()};
}

template <class On>
ORACLE_DEVICE void finish(const Round& round) {
  const std::int64_t thread = On::block() * kThreads + On::thread();
  const int part = On::thread() % kFinishLanes;
  const RowPart row = finish_row<On>(round, thread / kFinishLanes, part);
  const RowErrors errors =
      Threads<On>::across(kFinishLanes, row.errors, [](RowErrors a, const RowErrors& b) { return a += b; });
  if (part == 0 && row.place != kNoPlace && round.notes != nullptr)
    round.notes[row.place] = errors.note(*row.setting, row.largest_weight);
  const Summary own{row.tally, row.tally.wrong > 0 ? row.place : kNoPlace};
  const Summary summary = Threads<On>::across(kLanes, own, [](Summary a, const Summary& b) {
    return Summary{a.tally += b.tally, std::min(a.first_wrong, b.first_wrong)};
  });
  if (Threads<On>::lane() == 0 && round.summary != nullptr) On::merge(*round.summary, summary);
}

}  // namespace attnfuzz::oracle::gpu
