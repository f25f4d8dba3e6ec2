#include "oracle/merge/row.hpp"

namespace attnfuzz::oracle {
namespace {

struct MergedRowVerdict : Verdict {
  std::int64_t unbounded = 0;  ///< Elements of the output without a finite bound.
};

MergedRowVerdict judge_merged_row(const Merged& merged, std::int64_t token, int head, Precision precision) {
  const OwnedAnswer answer =
      merge_answer(read_row(merged.a, token, head, merged.size), read_row(merged.b, token, head, merged.size),
                   merged.conventions, merged.result.out.dtype, precision);
  MergedRowVerdict verdict;
  verdict.unbounded = std::ranges::count(answer.out, kInfinity, &Element::bound);
  const auto count = [&](Output output, int column, const Element& element, double got) {
    if (!(output == Output::lse ? count_lse_in : count_in)(verdict.tally, element, got) && !verdict.mismatch)
      verdict.mismatch = Mismatch{output, 0, token, head, column, got, element.value, element.bound};
  };
  for (int c = 0; c < merged.size; ++c)
    count(Output::out, c, answer.out[c], merged.result.out.at(token, head, c));
  if (merged.result.lse.data != nullptr)
    count(Output::lse, 0, answer.lse, merged.result.lse.at(token, head, 0));
  return verdict;
}

}  // namespace

Verdict judge_merge(const Merged& merged, Precision precision) {
  Verdict verdict;
  std::int64_t unbounded = 0;
  for (std::int64_t token = 0; token < merged.tokens; ++token) {
    for (int head = 0; head < merged.heads; ++head) {
      MergedRowVerdict row = judge_merged_row(merged, token, head, precision);
      if (row.mismatch && !verdict.mismatch) {
        row = judge_merged_row(merged, token, head, Precision::exact);
        verdict.mismatch = row.mismatch;
      }
      verdict.tally += row.tally;
      unbounded += row.unbounded;
    }
  }
  const std::int64_t not_judged = verdict.tally.output_not_judged();
  if (not_judged > verdict.tally.output_judged())
    verdict.unjudged = {0, not_judged + verdict.tally.output_judged(), not_judged, unbounded};
  return verdict;
}

}  // namespace attnfuzz::oracle
