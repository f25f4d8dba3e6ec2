#include "oracle/attention/gpu/oracle.hpp"

#include <algorithm>
#include <utility>

#include "oracle/attention/gpu/plan.hpp"
#include "oracle/attention/row_index.hpp"

namespace attnfuzz::oracle::gpu {
namespace {

std::vector<Descale> descales_of(const Problem& problem) {
  std::vector<Descale> descales;
  const auto has_none = [](const RequestInputs& request) { return request.descales.empty(); };
  if (std::all_of(problem.requests.begin(), problem.requests.end(), has_none)) return descales;
  for (const RequestInputs& request : problem.requests) {
    for (int head = 0; head < problem.semantics.heads.kv; ++head)
      descales.push_back(request.descales.of(head));
  }
  return descales;
}

/// A planned problem, with its tables and scratch memory on the machine.
class Work {
 public:
  Work(const Oracle& oracle, const Problem& problem, std::span<const RequestOutputs> outputs)
      : plan(plan_for(problem, oracle.round_bytes)), machine_(oracle.machine) {
    std::vector<RequestEntry> entries;
    std::vector<float> slopes;
    for (const RequestInputs& request : problem.requests) {
      entries.push_back({setting_of(problem.semantics, request), request.q, request.k, request.v,
                         request.bias, outputs.empty() ? RequestOutputs{} : outputs[entries.size()],
                         request.kv_len, request.slopes.empty() ? -1 : std::ssize(slopes)});
      slopes.insert(slopes.end(), request.slopes.begin(), request.slopes.end());
    }
    round.tables = {problem.semantics.heads,
                    scale_of(problem.semantics),
                    send(entries),
                    send(plan.tokens),
                    send(slopes),
                    send(problem.semantics.options.sinks),
                    send(descales_of(problem))};
    round.key_sets = send(plan.key_sets);
    round.blocks = send(plan.blocks);
    for (int queue = 0; queue < std::min<std::int64_t>(kQueues, std::ssize(plan.rounds)); ++queue) {
      for_each_array(scratch_.emplace_back(), round.tables, plan.most,
                     [&](auto*& array, std::int64_t length) { allocate(array, length); });
    }
  }

  /// Leaves the array null if it is empty.
  template <class T>
  void allocate(T*& array, std::int64_t length) {
    if (length > 0) array = static_cast<T*>(held_.emplace_back(machine_.allocate(length * sizeof(T))).get());
  }

  template <class T>
  T* send(const std::vector<T>& values) {
    T* array = nullptr;
    allocate(array, std::ssize(values));
    if (array != nullptr) machine_.upload(array, values.data(), values.size() * sizeof(T));
    return array;
  }

  /// Launches the kernels of the plan's next round.
  void run(const Counts& counts) {
    round.key_sets += std::exchange(round.key_set_count, counts.key_sets);
    round.blocks += std::exchange(round.block_count, counts.blocks);
    round.queue = (round.queue + 1) % static_cast<int>(scratch_.size());
    round.scratch = scratch_[round.queue];
    for (const auto& [kernel, blocks] :
         {std::pair{Kernel::widen_keys, counts.panels * kTileColumns / kLanes},
          {Kernel::widen_queries, counts.blocks},
          {Kernel::score, counts.stretches},
          {Kernel::normalise, counts.blocks},
          {Kernel::weigh, counts.segments * round.tables.slabs()},
          {Kernel::finish, counts.blocks * kTileRows * kFinishLanes / kThreads}}) {
      if (blocks > 0) machine_.run(kernel, blocks, round);
    }
  }

  const Plan plan;
  Round round;

 private:
  Machine& machine_;
  std::vector<Scratch> scratch_;  ///< For each queue.
  std::vector<Memory> held_;
};

}  // namespace

void Oracle::evaluate(const Problem& problem, const Consumer& consume) const {
  const Heads& heads = problem.semantics.heads;
  Work work(*this, problem, {});
  const std::int64_t per_row = heads.v_size + 1;
  work.allocate(work.round.answers, work.plan.most.blocks * kTileRows * per_row);
  const KeySet* key_sets = work.plan.key_sets.data();
  const RowBlock* block = work.plan.blocks.data();
  std::vector<Element> elements;
  std::vector<RowAnswer> answers;
  for (const Counts& counts : work.plan.rounds) {
    work.run(counts);
    elements.resize(counts.blocks * kTileRows * per_row);
    machine.download(elements.data(), work.round.answers, elements.size() * sizeof(Element));
    for (std::int64_t n = 0; n < counts.blocks; ++n, ++block) {
      answers.clear();
      for (int r = 0; r < block->rows; ++r) {
        const auto row = std::span(elements).subspan((n * kTileRows + r) * per_row, per_row);
        answers.push_back(
            {row_id(heads, work.plan.tokens.data(), key_sets[block->key_set].kv_head, block->first_row + r),
             row.first(heads.v_size), row.back()});
      }
      consume(answers);
    }
    key_sets += counts.key_sets;
  }
}

Count Oracle::count(const Problem& problem, std::span<const RequestOutputs> outputs,
                    std::span<const RowId> left_out) const {
  const RowIndex index(problem);
  Work work(*this, problem, outputs);
  std::vector<Place> places;
  for (const RowId& id : left_out) places.push_back(index.of(id));
  work.round.tables.left_out = work.send(places);
  work.round.tables.left_out_count = static_cast<int>(places.size());
  work.round.summary = work.send(std::vector<Summary>(1));
  std::vector<RowNote> notes(index.size());
  work.allocate(work.round.notes, std::ssize(notes));
  for (const Counts& counts : work.plan.rounds) work.run(counts);

  Summary summary;
  machine.download(&summary, work.round.summary, sizeof summary);
  if (!notes.empty()) machine.download(notes.data(), work.round.notes, notes.size() * sizeof(RowNote));
  if (summary.first_wrong == kNoPlace) return {summary.tally, std::move(notes)};
  return {summary.tally, std::move(notes), index.at(static_cast<std::int64_t>(summary.first_wrong))};
}

}  // namespace attnfuzz::oracle::gpu
