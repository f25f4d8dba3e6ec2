#include "oracle/attention/judge.hpp"

#include <cmath>
#include <map>
#include <mutex>
#include <vector>

#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/evaluate.hpp"
#include "oracle/attention/exact.hpp"
#include "oracle/attention/geometry.hpp"
#include "oracle/attention/gpu/oracle.hpp"
#include "oracle/attention/gpu/resident.hpp"
#include "oracle/attention/open_window.hpp"
#include "oracle/attention/row_index.hpp"
#include "oracle/attention/statistical/review.hpp"
#include "support/error.hpp"

namespace attnfuzz::oracle {
namespace {

struct RowVerdict {
  Verdict verdict;
  RowNote note;
};

/// The rows that the multiprecision oracle has rechecked. Its verdicts override those of the fp64 oracle.
using Rulings = std::map<RowId, RowVerdict>;

/// The result of comparing all wanted rows with their bounds.
struct BoundVerdict {
  Verdict verdict;
  std::vector<RowNote> notes;  ///< In the order of RowIndex.
};

RowId row_of(const Mismatch& mismatch) { return {mismatch.request, mismatch.row, mismatch.head}; }

void merge(Verdict& total, const Verdict& part) {
  total.tally += part.tally;
  if (part.mismatch && (!total.mismatch || row_of(*part.mismatch) < row_of(*total.mismatch))) {
    total.mismatch = part.mismatch;
  }
}

RowVerdict compare(const RowAnswer& answer, const Problem& problem, std::span<const RequestOutputs> all) {
  const RowId& id = answer.id;
  const RequestOutputs& outputs = all[id.request];
  const Setting setting = setting_of(problem.semantics, problem.requests[id.request]);
  const double out_roundoff = roundoff(setting.out, setting.arithmetic);
  Tally tally;
  RowErrors errors;
  std::optional<Mismatch> mismatch;
  const auto blame = [&](Output output, int column, double got, const Element& element) {
    if (!mismatch)
      mismatch = {output, id.request, id.row, id.head, column, got, element.value, element.bound};
  };
  thread_local std::vector<float> row;
  row.resize(answer.out.size());
  read_vector(outputs.out, id.row, id.head, row);
  for (int c = 0; c < std::ssize(answer.out); ++c) {
    const double got = row[c];
    errors.add(answer.out[c], got, out_roundoff);
    if (!count_in(tally, answer.out[c], got)) blame(Output::out, c, got, answer.out[c]);
  }
  if (outputs.lse.data != nullptr) {
    const double got = outputs.lse.at(id.row, id.head, 0);
    if (!count_lse_in(tally, answer.lse, got)) blame(Output::lse, 0, got, answer.lse);
  }
  return {{tally, mismatch}, errors.note(setting, answer.largest_weight)};
}

BoundVerdict compare_all(const Problem& problem, std::span<const RequestOutputs> outputs,
                         const Method& method, const Rulings& rulings) {
  const RowIndex index(problem);
  BoundVerdict total{.notes = std::vector<RowNote>(index.size())};
  std::mutex mutex;
  evaluate(problem, method, [&](std::span<const RowAnswer> answers) {
    Verdict block;
    for (const RowAnswer& answer : answers) {
      const auto ruling = rulings.find(answer.id);
      const RowVerdict row = ruling != rulings.end() ? ruling->second : compare(answer, problem, outputs);
      merge(block, row.verdict);
      total.notes[index.of(answer.id)] = row.note;
    }
    const std::scoped_lock lock(mutex);
    merge(total.verdict, block);
  });
  return total;
}

/// Multiprecision takes seconds for a long row. It cannot overrule an error that is clearly past its bound.
std::optional<Mismatch> clear_mismatch_in_long_row(const Problem& problem,
                                                   std::span<const RequestOutputs> outputs, const RowId& id) {
  constexpr std::int64_t kLongRow = 4096;
  constexpr double kClearRatio = 1.001;
  if (visible(problem.semantics.options, problem.requests[id.request], id.row).size() <= kLongRow)
    return std::nullopt;
  const std::vector<RowRange> rows{{id.request, id.row, id.row + 1}};
  const std::optional<Mismatch> found =
      compare_all({problem.semantics, problem.requests, rows}, outputs, {Precision::cpu}, {})
          .verdict.mismatch;
  return found && !(std::abs(found->got - found->exact) <= kClearRatio * found->bound) ? found : std::nullopt;
}

/// Repeats `count` until it finds no wrong row, or the multiprecision oracle confirms the first one. A second
/// round is needed only if an error is so close to its bound that the two oracles disagree about it.
BoundVerdict confirmed(const Problem& problem, std::span<const RequestOutputs> outputs, const Method& method,
                       const std::function<BoundVerdict(const Rulings&)>& count) {
  Rulings rulings;
  while (true) {
    BoundVerdict found = count(rulings);
    if (!found.verdict.mismatch || !method.confirms) return found;
    const RowId id = row_of(*found.verdict.mismatch);
    if (const auto clear =
            method.is_hurried ? clear_mismatch_in_long_row(problem, outputs, id) : std::nullopt) {
      found.verdict.mismatch = clear;
      return found;
    }
    std::vector<Element> out;
    const RowVerdict ruling = compare(exact_row(problem, id, out), problem, outputs);
    if (ruling.verdict.mismatch) {
      found.verdict.mismatch = ruling.verdict.mismatch;
      return found;
    }
    rulings.emplace(id, ruling);
  }
}

Verdict with_statistics(const Problem& problem, std::span<const RequestOutputs> outputs, BoundVerdict found,
                        const Method& method) {
  if (!found.verdict.mismatch) review_rows(problem, outputs, found.notes, method, found.verdict);
  return found.verdict;
}

}  // namespace

Verdict judge(const Problem& stated, std::span<const RequestOutputs> outputs, const Method& method) {
  if (method.precision == Precision::gpu) return judge_on({gpu::cuda_machine()}, stated, outputs, method);
  const Problem problem = with_settled_window(stated, outputs);
  const auto count = [&](const Rulings& rulings) { return compare_all(problem, outputs, method, rulings); };
  return with_statistics(
      problem, outputs,
      method.precision == Precision::exact ? count({}) : confirmed(problem, outputs, method, count), method);
}

bool pays_on_gpu(const Problem& problem, double least) {
  constexpr double kFewestUses = 2;
  const Heads& heads = problem.semantics.heads;
  double pairs = 0;
  for (const RowRange& range : problem.rows) {
    for (std::int64_t row = range.begin; row < range.end; ++row) {
      const KeyRange keys = visible(problem.semantics.options, problem.requests[range.request], row);
      pairs += static_cast<double>(keys.size()) * heads.q;
    }
  }
  double keys = 0;
  for (const RequestInputs& request : problem.requests)
    keys += static_cast<double>(request.kv_len) * heads.kv;
  return pairs * (heads.qk_size + heads.v_size) >= least && pairs >= kFewestUses * keys;
}

Verdict judge_on(const gpu::Oracle& oracle, const Problem& stated, std::span<const RequestOutputs> outputs,
                 const Method& method) {
  // The oracles disagree only on errors within a billionth of their bounds, so this many indicates a defect.
  constexpr std::size_t kMostOverruled = 16;
  const Problem problem = with_settled_window(stated, outputs);
  const gpu::Resident resident(oracle.machine, problem, outputs);
  const auto count = [&](const Rulings& rulings) {
    if (rulings.size() > kMostOverruled)
      throw Error("the GPU oracle keeps disagreeing with the multiprecision one; use --oracle cpu");
    std::vector<RowId> ruled;
    for (const auto& ruling : rulings) ruled.push_back(ruling.first);
    auto [tally, notes, wrong] = oracle.count(resident.problem(), resident.outputs(), ruled);
    BoundVerdict found{{tally}, std::move(notes)};
    if (wrong) found.verdict.mismatch = {.request = wrong->request, .row = wrong->row, .head = wrong->head};
    for (const auto& [id, ruling] : rulings) {
      found.verdict.tally += ruling.verdict.tally;
      found.notes[RowIndex(problem).of(id)] = ruling.note;
    }
    return found;
  };
  return with_statistics(problem, outputs, confirmed(problem, outputs, method, count), method);
}

}  // namespace attnfuzz::oracle
