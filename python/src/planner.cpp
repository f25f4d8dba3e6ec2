// Passes a batch to a planner in Python, with the members of Batch, and takes its Split.
#include "python/src/subject.hpp"

namespace attnfuzz::python {
namespace {

AttnfuzzPart part_of(nb::handle pair) { return {nb::cast<int>(pair[0]), nb::cast<int>(pair[1])}; }

/// Python has already checked the length of each list.
void take_split(nb::handle split, AttnfuzzSplit& answer) {
  int slot = 0;
  for (const nb::handle request : split["order"]) answer.order[slot++] = nb::cast<int>(request);
  answer.decodes = part_of(split["decodes"]);
  answer.prefills = part_of(split["prefills"]);
  const nb::object three_way = split["three_way"];
  answer.has_three_way = nb::len(three_way) == 3 ? 1 : 0;
  for (int i = 0; i < 3 * answer.has_three_way; ++i) answer.three_way[i] = part_of(three_way[i]);
  for (const nb::handle piece : split["pieces"]) {
    if (answer.piece_count++ >= answer.piece_capacity) continue;
    answer.pieces[answer.piece_count - 1] = {nb::cast<int>(piece[0]), nb::cast<int>(piece[1]),
                                             nb::cast<int>(piece[2]), nb::cast<int>(piece[3])};
  }
}

}  // namespace

void connect(planner::Operation /*operation*/, AttnfuzzSubject& subject) {
  subject.split = [](const AttnfuzzBatch* batch, AttnfuzzSplit* answer, AttnfuzzReason* reason) {
    const auto describe = [&](nb::dict& fields) {
      fields["scheduled"] = list_of(batch->scheduled, batch->requests);
      fields["computed"] = list_of(batch->computed, batch->requests);
      fields["prompt"] = list_of(batch->prompt, batch->requests);
      fields["padding_tokens"] = batch->padding_tokens;
      fields["threshold"] = batch->threshold;
      fields["uniform"] = batch->uniform != 0;
      fields["short_extends_as_decodes"] = batch->short_extends_as_decodes != 0;
      fields["reorder"] = batch->reorder != 0;
      fields["cuts"] = list_of(batch->cuts, batch->cut_count);
    };
    return run_step("run", reason, describe, [&](nb::handle split) { take_split(split, *answer); });
  };
}

}  // namespace attnfuzz::python
