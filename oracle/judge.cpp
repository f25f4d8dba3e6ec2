#include "oracle/judge.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "oracle/evaluate.hpp"
#include "oracle/exact.hpp"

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
    ++(element.judged ? tally.judged : tally.not_judged);
    if (!element.admits(got)) {
      if (tally.wrong++ > 0) return;
      mismatch = {output, id.request, id.row, id.head, column, got, element.value, element.bound};
    } else if (element.bound > 0 && element.bound < kInfinity) {
      tally.worst_ratio = std::max(tally.worst_ratio, element.error(got) / element.bound);
    }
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

}  // namespace

Verdict judge(const Problem& problem, std::span<const RequestOutputs> outputs, const Method& method) {
  Rulings rulings;
  // A second round takes an error so close to its bound that the two oracles disagree about it.
  while (true) {
    Verdict verdict = compare_all(problem, outputs, method, rulings);
    if (!verdict.mismatch || method.precision == Precision::exact) return verdict;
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

}  // namespace attnfuzz::oracle
