// The choices of vLLM's planner as of July 2026, rule by rule.
#include <algorithm>

#include "oracle/planner/rules.hpp"

namespace attnfuzz::planner {
namespace {

using Requests = std::vector<SplitRequest>;
using MicroBatches = std::vector<std::vector<SplitPiece>>;

constexpr int kClasses = 4;

int class_of(const SplitRequest& r, int threshold) {
  if (r.computed == 0) return 3;
  if (r.scheduled > threshold) return 2;
  return r.computed < r.prompt ? 1 : 0;
}

/// A request that is already in its class's region stays there. The others fill the gaps in their old order.
std::vector<int> order_of(const Case& c) {
  const int count = static_cast<int>(c.requests.size());
  const auto class_at = [&](int i) { return c.reorder ? class_of(c.requests[i], c.threshold) : 0; };
  std::vector<int> order(count);
  for (int wanted = 0, begin = 0; wanted < kClasses; ++wanted) {
    int end = begin;
    for (int i = 0; i < count; ++i) end += class_at(i) == wanted;
    for (int slot = begin, misplaced = 0; slot < end; ++slot) {
      order[slot] = slot;
      if (class_at(slot) == wanted) continue;
      while (class_at(misplaced) != wanted || (misplaced >= begin && misplaced < end)) ++misplaced;
      order[slot] = misplaced++;
    }
    begin = end;
  }
  return order;
}

/// Returns the index of the first request that passes the test, or the number of requests if none does.
template <class Test>
int first_that(const Requests& batch, Test test) {
  return static_cast<int>(std::ranges::find_if(batch, test) - batch.begin());
}

int boundary_of(const Case& c, const Requests& batch) {
  const int all = static_cast<int>(batch.size());
  if (all == 0) return 0;
  const int t = c.threshold;
  const int first = batch[0].scheduled;
  const bool all_short = std::ranges::all_of(batch, [&](const auto& r) { return r.scheduled <= t; });
  if (c.short_extends_as_decodes && all_short && (!c.uniform || t <= 1)) return all;
  if (first > t) return 0;
  if (c.uniform &&
      std::ranges::all_of(batch, [&](const auto& r) { return r.scheduled == first || r.scheduled == 0; }))
    return all;
  return first_that(batch, [&](const SplitRequest& r) {
    const bool prefilling = r.scheduled != 0 && r.computed < r.prompt;
    return (c.uniform ? r.scheduled != first : r.scheduled > t) ||
           (!c.short_extends_as_decodes && prefilling);
  });
}

/// At the end of the batch, the count includes the padding tokens.
int tokens_before(const Case& c, const Requests& batch, int slot) {
  int tokens = slot == std::ssize(batch) ? c.padding_tokens : 0;
  for (int i = 0; i < slot; ++i) tokens += batch[i].scheduled;
  return tokens;
}

MicroBatches micro_batches_of(const Case& c, const Requests& batch) {
  MicroBatches batches(c.cuts.size() + 1);
  int token = 0;
  for (int slot = 0; slot < std::ssize(batch); ++slot) {
    for (int done = 0; done < batch[slot].scheduled;) {
      const auto cut = std::ranges::upper_bound(c.cuts, token);
      const int rows = std::min(batch[slot].scheduled - done, cut == c.cuts.end() ? INT32_MAX : *cut - token);
      done += rows;
      token += rows;
      batches[cut - c.cuts.begin()].push_back({slot, rows, batch[slot].computed + done});
    }
  }
  return batches;
}

MicroBatches without_empty_pieces(MicroBatches batches) {
  for (auto& pieces : batches)
    std::erase_if(pieces, [](const SplitPiece& piece) { return piece.q_len == 0; });
  return batches;
}

}  // namespace

SplitPlan vllm_plan(const Case& c) {
  SplitPlan plan{order_of(c)};
  Requests batch(c.requests.size());
  std::ranges::transform(plan.order, batch.begin(), [&](int i) { return c.requests[i]; });
  const int all = static_cast<int>(batch.size());
  const auto up_to = [&](int end) { return SplitPart{end, tokens_before(c, batch, end)}; };
  const auto between = [&](int begin, int end) {
    return SplitPart{end - begin, up_to(end).tokens - up_to(begin).tokens};
  };

  plan.decodes = up_to(boundary_of(c, batch));
  plan.prefills = between(plan.decodes.requests, all);
  const int extends = first_that(batch, [&](const auto& r) { return r.scheduled > c.threshold; });
  const int prefills =
      first_that(batch, [&](const auto& r) { return r.scheduled > c.threshold && r.computed == 0; });
  plan.three_way = {up_to(extends), between(extends, prefills), between(prefills, all)};
  plan.micro_batches = micro_batches_of(c, batch);
  return plan;
}

bool matches_vllm(const Case& c, const SplitPlan& plan) {
  const SplitPlan theirs = vllm_plan(c);
  return plan.order == theirs.order && plan.decodes == theirs.decodes && plan.prefills == theirs.prefills &&
         (!plan.three_way || plan.three_way == theirs.three_way) &&
         (!plan.micro_batches || without_empty_pieces(*plan.micro_batches) == *theirs.micro_batches);
}

}  // namespace attnfuzz::planner
