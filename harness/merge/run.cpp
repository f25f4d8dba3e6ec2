// Runs a case on a subject that merges.
#include <cmath>

#include "harness/operations.hpp"
#include "oracle/merge/merge.hpp"

namespace attnfuzz::merge {
namespace {

/// A merge's tensors in logical order, with no strides.
struct LogicalMerge {
  Case c;
  std::map<MergeTensor, DenseTensor> tensors;

  /// The result points into this object.
  oracle::Merged view(const Contract& contract) const {
    using enum MergeTensor;
    const auto whole = [&](MergeTensor tensor) {
      return c.has(tensor) ? tensors.at(tensor).from(0) : TensorView{};
    };
    const bool has_unwritten =
        first_unwritten(tensors.at(out)) || (c.with_lse && first_unwritten(tensors.at(lse)));
    return {c.tokens,
            c.heads,
            c.head_dim,
            contract.conventions,
            {whole(a), whole(a_lse)},
            {whole(b), whole(b_lse)},
            {whole(out), whole(lse)},
            contract.lse_layout,
            has_unwritten};
  }
};

LogicalMerge make_parts(const Case& c) {
  LogicalMerge made{c};
  const Dtype dtype = c.dtype_of(MergeTensor::a);
  const float of_empty = c.values.empty_output ? filler_value(*c.values.empty_output, dtype) : 0;
  std::vector<float> columns(c.head_dim);
  for (const int part : {0, 1}) {
    DenseTensor& out =
        made.tensors[part == 0 ? MergeTensor::a : MergeTensor::b] = {dtype, c.tokens, c.heads, c.head_dim};
    DenseTensor& lses = made.tensors[part == 0 ? MergeTensor::a_lse : MergeTensor::b_lse] = {
        Dtype::fp32, c.tokens, c.heads, 1};
    for (std::int64_t token = 0; token < c.tokens; ++token) {
      for (int head = 0; head < c.heads; ++head) {
        const float lse = part_lse(c.values, part, {token, head});
        store(Dtype::fp32, lse, lses.row(token, head));
        if (std::isinf(lse)) {
          for (std::int64_t column = 0; column < c.head_dim; ++column)
            store(dtype, of_empty, out.row(token, head) + column * bytes_of(dtype));
        } else {
          fill_part(c.values, part, {token, head}, columns);
          store_saturating(dtype, columns, out.row(token, head));
        }
      }
    }
  }
  return made;
}

void judge(Session& session, const LogicalMerge& logical, const Contract& contract,
           const GuardedTensors& tensors) {
  const oracle::Merged merged = logical.view(contract);
  const Verdict verdict =
      session.as_oracle([&] { return oracle::judge_merge(merged, session.method.precision); });
  session.outcome.tally = verdict.tally;
  if (verdict.tally.output_not_judged() > verdict.tally.output_judged())
    session.outcome.unjudged =
        "most of the merged output could not be judged, because a correct kernel could give any value there";
  if (const auto& wrong = verdict.mismatch) {
    const TensorView& view = wrong->output == Output::lse ? merged.result.lse : merged.result.out;
    const bool unwritten = is_unwritten(view.dtype, view.address(wrong->row, wrong->head, wrong->column));
    throw fault_at(*wrong, describe(*wrong, "token", unwritten), tensors, wrong->row);
  }
  check_written(logical.tensors.at(MergeTensor::out), Fault::wrong_output);
  if (logical.c.with_lse) check_written(logical.tensors.at(MergeTensor::lse), Fault::wrong_lse);
}

}  // namespace

void run_case(Session& session, const Case& c, const Contract& contract) {
  LogicalMerge logical = make_parts(c);
  GuardedTensors tensors(session.arena, c.guard);
  AttnfuzzMerge arguments{.stream = session.device.select(c.launch)};
  const std::array passed{&arguments.a,     &arguments.b,     &arguments.out,
                          &arguments.a_lse, &arguments.b_lse, &arguments.lse};
  for (const MergeTensor tensor : every<MergeTensor>()) {
    if (!c.has(tensor)) continue;
    const PlacedTensor& placed =
        tensors.add({name_of(tensor), is_result(tensor), passed_as(c.dtype_of(tensor)),
                     geometry_of(c, tensor, contract.lse_layout),
                     is_lse(tensor) ? contract.index_alignment : contract.alignment});
    *passed.at(static_cast<std::size_t>(tensor)) = placed.passed;
    if (placed.is_output) {
      placed.fill_unwritten();
    } else {
      placed.fill(filler_value(Filler::loud, c.dtype_of(tensor)));
      placed.write(logical.tensors[tensor]);
    }
  }
  const auto run = [&] {
    invoke("merge", [&](auto* reason) { return session.subject.merge(&arguments, reason); });
  };
  const auto take_and_judge = [&](bool /*is_last*/) {
    for (const MergeTensor tensor : {MergeTensor::out, MergeTensor::lse}) {
      if (c.has(tensor)) logical.tensors[tensor] = tensors[name_of(tensor)].take(c.tokens);
    }
    tensors.check_the_rest();
    session.offer([&] { return logical; });
    judge(session, logical, contract, tensors);
  };
  session.launch(tensors, c.launch, {run, take_and_judge});
  session.outcome.exercised = features_used(c);
}

Explanation explain_calls(const Contract& contract, const Observations& observations, int /*threads*/) {
  std::vector<oracle::Merged> evidence;
  for (const auto& [purpose, seen] : observations)
    evidence.push_back(std::any_cast<const LogicalMerge&>(seen).view(contract));
  return oracle::explain_merge(evidence);
}

}  // namespace attnfuzz::merge
