#include "harness/planner/run.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "harness/invoke.hpp"

namespace attnfuzz {
namespace {

/// A planner has no tensors, so its arrays take the arena's regions in turn.
class GuardedArrays {
 public:
  explicit GuardedArrays(Arena& arena) : arena_(arena) {}

  template <class T>
  std::span<T> copy_of(const std::vector<T>& values) {
    std::byte* memory = arena_.reserve(
        static_cast<Role>(used_++), std::ssize(values) * static_cast<std::int64_t>(sizeof(T)), Guard::after);
    const std::span copy(reinterpret_cast<T*>(memory), values.size());
    std::copy(values.begin(), values.end(), copy.begin());
    return copy;
  }

 private:
  Arena& arena_;
  int used_ = 0;
};

std::vector<std::int32_t> column_of(const SplitCase& c, int SplitRequest::* length) {
  std::vector<std::int32_t> column;
  column.reserve(c.requests.size());
  for (const SplitRequest& request : c.requests) column.push_back(request.*length);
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
      throw SubjectFault{Fault::wrong_split, fmt::format("micro-batches: a piece is in number {} of {}",
                                                         piece.micro_batch, batches.size())};
    }
    batches[piece.micro_batch].push_back({piece.request, piece.q_len, piece.kv_len});
  }
  return batches;
}

}  // namespace

SplitPlan call_planner(const AttnfuzzSubject& subject, const SplitCase& c, Arena& arena) {
  GuardedArrays arrays(arena);
  const std::array given{column_of(c, &SplitRequest::scheduled), column_of(c, &SplitRequest::computed),
                         column_of(c, &SplitRequest::prompt), c.cuts};
  std::array<std::span<std::int32_t>, given.size()> passed;
  for (std::size_t i = 0; i < given.size(); ++i) passed[i] = arrays.copy_of(given[i]);
  const AttnfuzzBatch batch{.requests = static_cast<std::int32_t>(c.requests.size()),
                            .scheduled = passed[0].data(),
                            .computed = passed[1].data(),
                            .prompt = passed[2].data(),
                            .padding_tokens = c.padding_tokens,
                            .threshold = c.threshold,
                            .uniform = c.uniform ? 1 : 0,
                            .short_extends_as_decodes = c.short_extends_as_decodes ? 1 : 0,
                            .reorder = c.reorder ? 1 : 0,
                            .cut_count = static_cast<std::int32_t>(c.cuts.size()),
                            .cuts = passed[3].data()};

  std::vector<std::int32_t> identity(c.requests.size());
  std::iota(identity.begin(), identity.end(), 0);
  const std::span order = arrays.copy_of(identity);
  const std::span pieces =
      arrays.copy_of(std::vector<AttnfuzzPiece>(2 * (c.requests.size() + c.cuts.size() + 1)));
  AttnfuzzSplit answer{.order = order.data(),
                       .pieces = pieces.data(),
                       .piece_capacity = static_cast<std::int32_t>(pieces.size())};
  invoke("split", [&](AttnfuzzReason* reason) { return subject.split(&batch, &answer, reason); });

  for (std::size_t i = 0; i < given.size(); ++i) {
    if (std::equal(given[i].begin(), given[i].end(), passed[i].begin())) continue;
    throw SubjectFault{
        Fault::changed_input,
        fmt::format("the array {} changed", std::array{"scheduled", "computed", "prompt", "cuts"}.at(i))};
  }
  SplitPlan plan{{order.begin(), order.end()}, part_of(answer.decodes), part_of(answer.prefills)};
  if (answer.has_three_way != 0)
    plan.three_way = {part_of(answer.three_way[0]), part_of(answer.three_way[1]),
                      part_of(answer.three_way[2])};
  if (!c.cuts.empty()) plan.micro_batches = micro_batches_of(pieces, answer.piece_count, c.cuts.size());
  return plan;
}

}  // namespace attnfuzz
