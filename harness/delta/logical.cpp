#include "harness/delta/logical.hpp"

#include "harness/memory/guarded_tensors.hpp"
#include "oracle/delta/head.hpp"

namespace attnfuzz::delta {
namespace {

/// These slots of a pool hold states even if no sequence names them, so that a cause can say which was read.
constexpr int kLiveSlots = 4;

TensorView view_of(const Model& model, const State& state) {
  TensorView view = state->from(0);
  if (model.v_first) std::swap(view.head_stride, view.column_stride);
  return view;
}

/// `values` is one head as [K, V].
template <class Values>
void store_head(const Model& model, const Values& values, int head, DenseTensor& state) {
  const auto [qk, v, k_size, v_size] = model.heads;
  std::vector<float> stored(values.begin(), values.end());
  for (std::size_t i = 0; i < stored.size() && model.v_first; ++i)
    stored[i] = static_cast<float>(values[i % k_size * v_size + i / k_size]);
  store_saturating(state.dtype(), stored, state.row(head, 0));
}

State filled_state(const Model& model, float value) {
  DenseTensor state = blank_state(model);
  for (std::int64_t i = 0; i < model.state_size() && value != 0; ++i)
    store(state.dtype(), value, state.row(0, 0) + i * bytes_of(state.dtype()));
  return std::make_shared<const DenseTensor>(std::move(state));
}

void make_tokens(const Call& call, std::map<Tensor, DenseTensor>& tensors) {
  const Heads& heads = call.model.heads;
  const Rule& rule = call.model.rule;
  const auto add = [&](Tensor tensor, int count, int columns) -> DenseTensor& {
    return tensors[tensor] = {call.dtype_of(tensor), call.tokens(), count, columns};
  };
  DenseTensor& q = add(Tensor::q, heads.qk, heads.k_size);
  DenseTensor& k = add(Tensor::k, heads.qk, heads.k_size);
  DenseTensor& v = add(Tensor::v, heads.v, heads.v_size);
  DenseTensor& g = add(Tensor::g, heads.v, rule.gate_size(heads));
  DenseTensor& beta = add(Tensor::beta, heads.v, 1);
  std::vector<float> of_q(heads.k_size);
  std::vector<float> of_k(heads.k_size);
  std::vector<float> of_v(heads.v_size);
  std::vector<float> of_g(g.columns());
  std::int64_t token = 0;
  for (const Sequence& sequence : call.sequences) {
    for (std::int64_t t = 0; t < sequence.len; ++t, ++token) {
      for (int head = 0; head < heads.v; ++head) {
        const Place place{sequence.id, sequence.start + t, head};
        fill_v(call.values, place, of_v);
        fill_gate(call.values, rule, place, of_g);
        store_saturating(v.dtype(), of_v, v.row(token, head));
        store_saturating(g.dtype(), of_g, g.row(token, head));
        store(beta.dtype(), beta_at(call.values, rule, place), beta.row(token, head));
        if (head >= heads.qk) continue;
        fill_q_and_k(call.values, rule, place, of_q, of_k);
        store_saturating(q.dtype(), of_q, q.row(token, head));
        store_saturating(k.dtype(), of_k, k.row(token, head));
      }
    }
  }
}

void make_gate_parameters(LogicalCall& made) {
  const Model& model = made.call.model;
  std::vector<float> bias(model.rule.gate_size(model.heads));
  made.a_log = {Dtype::fp32, 1, model.heads.v, 1};
  made.dt_bias = {Dtype::fp32, 1, model.heads.v, static_cast<int>(bias.size())};
  for (int head = 0; head < model.heads.v; ++head) {
    store(Dtype::fp32, a_log_of(made.call.values, model.rule, head), made.a_log.row(0, head));
    fill_dt_bias(made.call.values, head, bias);
    store_saturating(Dtype::fp32, bias, made.dt_bias.row(0, head));
  }
}

}  // namespace

DenseTensor blank_state(const Model& model) {
  const auto [qk, v, k_size, v_size] = model.heads;
  return {model.state_dtype(), v, model.v_first ? v_size : k_size, model.v_first ? k_size : v_size};
}

oracle::linear::Problem LogicalCall::problem(const Rounding& rounding) const {
  const Model& model = call.model;
  const auto whole = [&](Tensor tensor) {
    return tensors.contains(tensor) ? tensors.at(tensor).from(0) : TensorView{};
  };
  oracle::linear::Problem made{.heads = model.heads,
                               .rule = model.rule,
                               .rounding = rounding,
                               .q = whole(Tensor::q),
                               .k = whole(Tensor::k),
                               .v = whole(Tensor::v),
                               .g = whole(Tensor::g),
                               .beta = whole(Tensor::beta),
                               .out = whole(Tensor::out),
                               .a_log = a_log.empty() ? TensorView{} : a_log.from(0),
                               .dt_bias = dt_bias.empty() ? TensorView{} : dt_bias.from(0),
                               .is_pooled = call.pool.has_value(),
                               .v_first = model.v_first};
  for (const auto& [index, state] : before) made.earlier[index] = view_of(model, state);
  for (std::int64_t n = 0; n < std::ssize(call.sequences); made.tokens += call.sequences[n++].len) {
    const Sequence& sequence = call.sequences[n];
    if (sequence.is_padding()) continue;
    oracle::linear::Sequence& own =
        made.sequences.emplace_back(oracle::linear::Sequence{.request = n,
                                                             .first = made.tokens,
                                                             .length = sequence.len,
                                                             .slots = sequence.slots,
                                                             .column = sequence.accepted - 1});
    if (call.initial_state && !sequence.is_new)
      own.initial = made.earlier.at(call.pool ? sequence.first_slot() : n);
    for (const auto [tokens, index] : stores_of(call, n))
      own.snapshots.push_back(
          {tokens, index, after.contains(index) ? view_of(model, after.at(index)) : TensorView{}});
  }
  return made;
}

State StateStore::state_of(const Call& call, std::int64_t owner) const {
  if (const auto found = kept_.find(owner); found != kept_.end()) return found->second;
  DenseTensor state = blank_state(model_);
  std::vector<float> values(model_.state_size() / model_.heads.v);
  for (int head = 0; head < model_.heads.v; ++head) {
    fill_state(call.values, owner, head, values);
    store_head(model_, values, head, state);
  }
  return std::make_shared<const DenseTensor>(std::move(state));
}

LogicalCall StateStore::inputs_of(const Call& call) {
  if (call.model != model_ || call.pool.has_value() != is_pooled_) kept_.clear();
  model_ = call.model;
  is_pooled_ = call.pool.has_value();
  LogicalCall made{call};
  make_tokens(call, made.tensors);
  if (model_.rule.gate != Gate::log) make_gate_parameters(made);
  if (!call.initial_state) return made;

  const State zeros = filled_state(model_, 0);
  for (std::int64_t n = 0; n < std::ssize(call.sequences); ++n) {
    const Sequence& sequence = call.sequences[n];
    if (!call.pool) made.before[n] = sequence.is_new ? zeros : state_of(call, sequence.id);
    for (const int slot : sequence.slots) {
      if (slot != kNoSlot) made.before[slot] = state_of(call, slot);
    }
    if (!call.pool || !sequence.is_new || sequence.is_padding()) continue;
    State& first = made.before[sequence.first_slot()];
    if (!call.pool->has_initial_state) {
      first = zeros;
    } else if (call.values.filler != Filler::loud) {
      first = filled_state(model_, filler_value(call.values.filler, model_.state_dtype()));
    }
  }
  for (int slot = 0; call.pool && slot < std::min(kLiveSlots, call.pool->slots); ++slot) {
    if (!made.before.contains(slot)) made.before[slot] = state_of(call, slot);
  }
  return made;
}

void StateStore::keep(const LogicalCall& done) {
  for (const auto& [index, state] : done.after)
    kept_[is_pooled_ ? index : done.call.sequences[index].id] = state;
}

States exact_states(const LogicalCall& logical) {
  const Model& model = logical.call.model;
  const oracle::linear::Problem problem = logical.problem({});
  States all;
  for (const oracle::linear::Sequence& sequence : problem.sequences) {
    std::vector<DenseTensor> states(sequence.snapshots.size(), blank_state(model));
    for (int head = 0; head < model.heads.v; ++head) {
      const oracle::linear::Results results = follow(read_head(problem, sequence, head));
      for (std::size_t n = 0; n < states.size(); ++n)
        store_head(model, results.states[n].all(), head, states[n]);
    }
    for (std::size_t n = 0; n < states.size(); ++n)
      all[sequence.snapshots[n].index] = std::make_shared<const DenseTensor>(std::move(states[n]));
  }
  return all;
}

}  // namespace attnfuzz::delta
