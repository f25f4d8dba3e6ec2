#include "oracle/judge.hpp"

#include <map>
#include <mutex>
#include <vector>

#include "oracle/evaluate.hpp"
#include "oracle/exact.hpp"
#include "oracle/geometry.hpp"
#include "oracle/gpu/oracle.hpp"
#include "oracle/gpu/resident.hpp"
#include "problem/error.hpp"

namespace attnfuzz::oracle {
namespace {

/// Verdicts on single rows by the multiprecision oracle, which overrule the fp64 one.
using Rulings = std::map<RowId, Verdict>;

RowId row_of(const Mismatch& mismatch) { return {mismatch.request, mismatch.row, mismatch.head}; }

void merge(Verdict& total, const Verdict& part) {
  total.tally += part.tally;
  if (part.mismatch && (!total.mismatch || row_of(*part.mismatch) < row_of(*total.mismatch))) {
    total.mismatch = part.mismatch;
  }
}

Verdict compare(const RowAnswer& answer, const RequestOutputs& outputs) {
  const RowId& id = answer.id;
  Tally tally;
  std::optional<Mismatch> mismatch;
  const auto check = [&](Output output, int column, double got, const Element& element) {
    if (!count_in(tally, element, got) && !mismatch)
      mismatch = {output, id.request, id.row, id.head, column, got, element.value, element.bound};
  };
  for (int c = 0; c < std::ssize(answer.out); ++c) {
    check(Output::out, c, outputs.out.at(id.row, id.head, c), answer.out[c]);
  }
  if (outputs.lse.data != nullptr) check(Output::lse, 0, outputs.lse.at(id.row, id.head, 0), answer.lse);
  return {tally, mismatch};
}

Verdict compare_all(const Problem& problem, std::span<const RequestOutputs> outputs, const Method& method,
                    const Rulings& rulings) {
  Verdict total;
  std::mutex mutex;
  evaluate(problem, method, [&](std::span<const RowAnswer> answers) {
    Verdict block;
    for (const RowAnswer& answer : answers) {
      const auto ruling = rulings.find(answer.id);
      merge(block, ruling != rulings.end() ? ruling->second : compare(answer, outputs[answer.id.request]));
    }
    const std::scoped_lock lock(mutex);
    merge(total, block);
  });
  return total;
}

/// Repeats `count` until the multiprecision oracle confirms its first wrong row, or it finds none. A second
/// round takes an error so close to its bound that the two oracles disagree about it.
Verdict confirmed(const Problem& problem, std::span<const RequestOutputs> outputs,
                  const std::function<Verdict(const Rulings&)>& count) {
  Rulings rulings;
  while (true) {
    Verdict verdict = count(rulings);
    if (!verdict.mismatch) return verdict;
    const RowId id = row_of(*verdict.mismatch);
    std::vector<Element> out;
    const Verdict ruling = compare(exact_row(problem, id, out), outputs[id.request]);
    if (ruling.mismatch) {
      verdict.mismatch = ruling.mismatch;
      return verdict;
    }
    rulings.emplace(id, ruling);
  }
}

}  // namespace

Verdict judge(const Problem& problem, std::span<const RequestOutputs> outputs, const Method& method) {
  if (method.precision == Precision::exact) return compare_all(problem, outputs, method, {});
  if (method.precision == Precision::gpu) return judge_on({gpu::cuda_machine()}, problem, outputs);
  return confirmed(problem, outputs,
                   [&](const Rulings& rulings) { return compare_all(problem, outputs, method, rulings); });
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

Verdict judge_on(const gpu::Oracle& oracle, const Problem& problem, std::span<const RequestOutputs> outputs) {
  // Chance does not put so many errors within a billionth of their bounds.
  constexpr std::size_t kMostOverruled = 16;
  const gpu::Resident resident(oracle.machine, problem, outputs);
  return confirmed(problem, outputs, [&](const Rulings& rulings) {
    if (rulings.size() > kMostOverruled)
      throw Error("the GPU oracle keeps disagreeing with the multiprecision one; use --oracle cpu");
    Verdict verdict;
    std::vector<RowId> ruled;
    for (const auto& [id, ruling] : rulings) {
      ruled.push_back(id);
      verdict.tally += ruling.tally;
    }
    const auto [tally, wrong] = oracle.count(resident.problem(), resident.outputs(), ruled);
    verdict.tally += tally;
    if (wrong) verdict.mismatch = {.request = wrong->request, .row = wrong->row, .head = wrong->head};
    return verdict;
  });
}

}  // namespace attnfuzz::oracle
