// Runs a case on a planner.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "harness/operations.hpp"
#include "oracle/planner/rules.hpp"

namespace attnfuzz::planner {
namespace {

std::vector<std::int32_t> column_of(const Case& c, int SplitRequest::* length) {
  std::vector<std::int32_t> column(c.requests.size());
  std::ranges::transform(c.requests, column.begin(), length);
  return column;
}

SplitPart part_of(AttnfuzzPart part) { return {part.requests, part.tokens}; }

std::vector<std::vector<SplitPiece>> micro_batches_of(std::span<const AttnfuzzPiece> room, int count,
                                                      std::size_t cuts) {
  if (count < 0 || count > std::ssize(room)) {
    throw SubjectFault{Fault::wrong_split,
                       fmt::format("micro-batches: piece_count is {}, with room for {}", count, room.size())};
  }
  std::vector<std::vector<SplitPiece>> batches(cuts + 1);
  for (const AttnfuzzPiece& piece : room.first(count)) {
    if (piece.micro_batch < 0 || piece.micro_batch >= std::ssize(batches)) {
      throw SubjectFault{Fault::wrong_split,
                         fmt::format("micro-batches: a piece has micro_batch {}, but the count is {}",
                                     piece.micro_batch, batches.size())};
    }
    batches[piece.micro_batch].push_back({piece.request, piece.q_len, piece.kv_len});
  }
  return batches;
}

SplitPlan plan_in(const AttnfuzzSplit& answer, const GuardedTensors& arrays, std::size_t cuts) {
  SplitPlan plan{arrays["order"].take_integers(), part_of(answer.decodes), part_of(answer.prefills)};
  const std::vector<std::int32_t> words = arrays["pieces"].take_integers();
  arrays.check_the_rest();
  if (answer.has_three_way != 0)
    plan.three_way = {part_of(answer.three_way[0]), part_of(answer.three_way[1]),
                      part_of(answer.three_way[2])};
  std::vector<AttnfuzzPiece> pieces(words.size() * sizeof words[0] / sizeof(AttnfuzzPiece));
  std::memcpy(pieces.data(), words.data(), words.size() * sizeof words[0]);
  if (cuts > 0) plan.micro_batches = micro_batches_of(pieces, answer.piece_count, cuts);
  return plan;
}

}  // namespace

void run_case(Session& session, const Case& c, const Contract& /*contract*/) {
  GuardedTensors arrays(session.arena, Guard::after);
  const auto add = [&](const char* name, const std::vector<std::int32_t>& values, bool is_output = false) {
    const PlacedTensor& array = arrays.add_array(name, kInt32, {std::ssize(values)}, 4, 0, is_output);
    array.fill(0x7f);
    std::ranges::copy(values, array.before<std::int32_t>().begin());
    return static_cast<std::int32_t*>(array.passed.data);
  };
  const AttnfuzzBatch batch{.requests = static_cast<std::int32_t>(c.requests.size()),
                            .scheduled = add("scheduled", column_of(c, &SplitRequest::scheduled)),
                            .computed = add("computed", column_of(c, &SplitRequest::computed)),
                            .prompt = add("prompt", column_of(c, &SplitRequest::prompt)),
                            .padding_tokens = c.padding_tokens,
                            .threshold = c.threshold,
                            .uniform = c.uniform ? 1 : 0,
                            .short_extends_as_decodes = c.short_extends_as_decodes ? 1 : 0,
                            .reorder = c.reorder ? 1 : 0,
                            .cut_count = static_cast<std::int32_t>(c.cuts.size()),
                            .cuts = add("cuts", c.cuts)};
  std::vector<std::int32_t> identity(c.requests.size());
  std::iota(identity.begin(), identity.end(), 0);
  const std::size_t room = 2 * (c.requests.size() + c.cuts.size() + 1);
  const std::vector<std::int32_t> no_pieces(room * sizeof(AttnfuzzPiece) / sizeof(std::int32_t));
  AttnfuzzSplit answer{.order = add("order", identity, true),
                       .pieces = reinterpret_cast<AttnfuzzPiece*>(add("pieces", no_pieces, true)),
                       .piece_capacity = static_cast<std::int32_t>(room)};

  const auto run = [&] {
    invoke("split", [&](auto* reason) { return session.subject.split(&batch, &answer, reason); });
  };
  const auto judge = [&](bool /*is_last*/) {
    const SplitPlan plan = plan_in(answer, arrays, c.cuts.size());
    Outcome& outcome = session.outcome;
    ++outcome.tally.judged;
    if (auto broken = judge_split(c, plan)) {
      ++outcome.tally.wrong;
      throw SubjectFault{Fault::wrong_split, *std::move(broken)};
    }
    outcome.exercised = features_used(c);
    outcome.unlike_vllm = !matches_vllm(c, plan);
  };
  session.launch(arrays, Launch::default_stream, {run, judge});
}

}  // namespace attnfuzz::planner
