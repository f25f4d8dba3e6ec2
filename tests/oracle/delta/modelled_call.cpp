#include "tests/oracle/delta/modelled_call.hpp"

namespace attnfuzz::oracle::linear {
namespace {

using faulty::FloatRow;

float logistic(float x) { return 1 / (1 + std::exp(-x)); }

FloatRow row_in(const TensorView& view, std::int64_t token, int head, int size) {
  FloatRow row(size);
  for (int i = 0; i < size && view.data != nullptr; ++i) row[i] = view.at(token, head, i);
  return row;
}

void defined_norm(FloatRow& row) {
  float squares = 1e-6F;
  for (const float value : row) squares += value * value;
  for (float& value : row) value /= std::sqrt(squares);
}

FloatRow gates_in(const Problem& problem, std::int64_t token, int head) {
  const delta::Rule& rule = problem.rule;
  FloatRow gates = row_in(problem.g, token, head, rule.gate_size(problem.heads));
  const FloatRow bias = row_in(problem.dt_bias, 0, head, rule.gate_size(problem.heads));
  const float rate = std::exp(row_in(problem.a_log, 0, head, 1)[0]);
  for (std::size_t i = 0; i < gates.size() && rule.gate != delta::Gate::log; ++i) {
    const float x = gates[i] + bias[i];
    gates[i] = rule.gate == delta::Gate::bounded ? rule.lower_bound * logistic(rate * x)
                                                 : -rate * (x > 20 ? x : std::log1p(std::exp(x)));
  }
  gates.resize(problem.heads.k_size, float{gates[0]});
  return gates;
}

faulty::DeltaHead activated_head(const Problem& problem, const Sequence& sequence, int head,
                                 const Norm& norm) {
  const auto [qk, v, k_size, v_size] = problem.heads;
  const delta::Rule& rule = problem.rule;
  faulty::DeltaHead made{.scale = rule.scale.value_or(1 / std::sqrt(static_cast<float>(k_size)))};
  for (int i = 0; i < k_size; ++i) made.state.push_back(row_in(sequence.initial, head, i, v_size));
  for (std::int64_t token = sequence.first; token < sequence.first + sequence.length; ++token) {
    const float beta = problem.beta.at(token, head, 0);
    made.tokens.push_back({row_in(problem.q, token, head * qk / v, k_size),
                           row_in(problem.k, token, head * qk / v, k_size),
                           row_in(problem.v, token, head, v_size), gates_in(problem, token, head),
                           rule.beta_sigmoid ? logistic(beta) * (rule.negative_eigenvalues ? 2 : 1) : beta});
    if (!rule.l2norm) continue;
    norm(made.tokens.back().q);
    norm(made.tokens.back().k);
  }
  return made;
}

void keep_state(const faulty::FloatRows& rows, int head, bool v_first, DenseTensor& state) {
  for (int i = 0; i < std::ssize(rows); ++i) {
    for (int c = 0; c < std::ssize(rows[i]); ++c) {
      const std::int64_t column = v_first ? i : c;
      store(state.dtype(), rows[i][c], state.row(head, v_first ? c : i) + column * bytes_of(state.dtype()));
    }
  }
}

}  // namespace

delta::Call call_with(const delta::Model& model, const delta::Values& values,
                      const std::vector<int>& lengths) {
  delta::Call call{
      .model = model, .packed = true, .initial_state = true, .final_state = true, .values = values};
  for (const int length : lengths)
    call.sequences.push_back({.id = static_cast<int>(call.sequences.size()), .len = length});
  return call;
}

delta::LogicalCall modelled(const delta::Call& call, const KernelModel& kernel) {
  validate(delta::Case{{call}});
  const delta::Model& model = call.model;
  delta::LogicalCall logical = delta::StateStore().inputs_of(call);
  Problem problem = logical.problem({});
  if (kernel.misread) kernel.misread(problem);
  DenseTensor out(model.dtype, call.tokens(), model.heads.v, model.heads.v_size);
  for (const Sequence& sequence : problem.sequences) {
    DenseTensor state = blank_state(model);
    for (int head = 0; head < model.heads.v; ++head) {
      faulty::DeltaHead own =
          activated_head(problem, sequence, head, kernel.norm ? kernel.norm : defined_norm);
      if (kernel.edit) kernel.edit(own);
      std::int64_t token = sequence.first;
      for (const FloatRow& row : run_model(own, kernel.chunk_size, model.dtype, kernel.carry))
        store_saturating(model.dtype, row, out.row(token++, head));
      keep_state(own.state, head, problem.v_first, state);
    }
    logical.after[sequence.snapshots.at(0).index] = std::make_shared<const DenseTensor>(std::move(state));
  }
  logical.tensors[delta::Tensor::out] = std::move(out);
  return logical;
}

}  // namespace attnfuzz::oracle::linear
