#include "problem/delta/case.hpp"

#include "support/saturating.hpp"

namespace attnfuzz::delta {
namespace {

/// flash-linear-attention calls the gates from this one up to 0 safe.
constexpr float kSafeGate = -5;

/// No generated gate is below this.
float strongest_gate(const Call& call) {
  const Rule& rule = call.model.rule;
  return rule.gate == Gate::bounded ? rule.lower_bound : -5 * call.values.decay;
}

int largest_slot(const Call& call) {
  int largest = 0;
  for (const Sequence& sequence : call.sequences) {
    for (const int slot : sequence.slots) largest = std::max(largest, slot);
  }
  return largest;
}

Features features_of_model(const Model& model) {
  using enum Feature;
  const Rule& rule = model.rule;
  Features used{delta};
  used.set(gqa, model.heads.group() > 1);
  used.set(v_head_size, model.heads.k_size != model.heads.v_size);
  used.set(channel_gate, rule.channel_gate);
  used.set(softplus_gate, rule.gate == Gate::softplus);
  used.set(bounded_gate, rule.gate == Gate::bounded);
  used.set(l2norm, rule.l2norm);
  used.set(beta_sigmoid, rule.beta_sigmoid);
  used.set(negative_eigenvalues, rule.negative_eigenvalues);
  used.set(scale, rule.scale.has_value());
  used.set(narrow_gate, model.narrow_gate);
  used.set(wide_beta, model.wide_beta);
  used.set(narrow_state, model.narrow_state);
  used.set(v_first, model.v_first);
  return used;
}

Features features_of_pool(const Call& call, const Pool& pool) {
  using enum Feature;
  const auto lacks_a_slot = [](const Sequence& one) { return std::ranges::count(one.slots, kNoSlot) > 0; };
  Features used{state_pool};
  used.set(drafts, pool.drafts > 0);
  used.set(pooled_prefill, pool.drafts == 0 && call.longest() > 1);
  used.set(null_slots, std::ranges::any_of(call.sequences, lacks_a_slot));
  used.set(has_initial_state, pool.has_initial_state);
  used.set(padded_slots, pool.pad > 0);
  used.set(far_offsets, pool.slots * call.slot_stride() >= kFarOffset);
  return used;
}

}  // namespace

Dtype Call::dtype_of(Tensor tensor) const {
  const bool is_wide =
      (tensor == Tensor::g && !model.narrow_gate) || (tensor == Tensor::beta && model.wide_beta);
  return is_wide ? Dtype::fp32 : model.dtype;
}

std::int64_t Call::tokens() const {
  std::int64_t sum = 0;
  for (const Sequence& sequence : sequences) sum += sequence.len;
  return sum;
}

int Call::longest() const {
  int most = 0;
  for (const Sequence& sequence : sequences) most = std::max(most, sequence.len);
  return most;
}

std::vector<Axis> axes_of(const Model& model, Tensor tensor) {
  std::vector axes{Axis::batch, Axis::token, Axis::head, Axis::column};
  if (tensor == Tensor::beta || (tensor == Tensor::g && !model.rule.channel_gate)) axes.pop_back();
  return axes;
}

Geometry geometry_of(const Call& call, Tensor tensor) {
  const Heads& heads = call.model.heads;
  const bool is_qk = tensor == Tensor::q || tensor == Tensor::k;
  const std::vector<Axis> axes = axes_of(call.model, tensor);
  PerAxis sizes;
  sizes[Axis::batch] = call.packed ? 1 : std::ssize(call.sequences);
  sizes[Axis::token] = call.packed ? call.tokens() : call.longest();
  sizes[Axis::head] = is_qk ? heads.qk : heads.v;
  sizes[Axis::column] = axes.back() != Axis::column    ? 1
                        : is_qk || tensor == Tensor::g ? heads.k_size
                                                       : heads.v_size;
  return lay_out(call.layout(tensor), axes, sizes);
}

std::vector<Store> stores_of(const Call& call, std::size_t sequence) {
  const Sequence& own = call.sequences[sequence];
  if (!call.final_state || own.is_padding()) return {};
  if (!call.pool) return {{own.len, static_cast<std::int64_t>(sequence)}};
  if (call.pool->drafts == 0) return {{own.len, own.first_slot()}};
  std::vector<Store> stores;
  for (int token = 0; token < own.len; ++token) {
    if (own.slots[token] != kNoSlot) stores.push_back({token + 1, own.slots[token]});
  }
  return stores;
}

Features features_used(const Call& call) {
  using enum Feature;
  Features used =
      features_of_model(call.model) | (call.pool ? features_of_pool(call, *call.pool) : Features{});
  used.set(packed, call.packed);
  used.set(initial_state, call.initial_state);
  used.set(final_state, call.final_state);
  used.set(several_requests, call.sequences.size() > 1);
  used.set(empty_requests, std::ranges::count(call.sequences, 0, &Sequence::len) > 0);
  used.set(strong_decay, strongest_gate(call) < kSafeGate);
  used.set(growing_state, call.values.decay < 0);
  used.set(strides, call.layouts != Call{}.layouts);
  used.set(stream, call.launch == Launch::stream);
  return used;
}

Features features_used(const Case& c) {
  Features used;
  for (const Call& call : c.calls) used = used | features_used(call);
  return used;
}

std::int64_t work_of(const Call& call) {
  // A token passes over its state four times, and so does each state that is loaded or stored. In an
  // emulator, every step of a head also has a fixed cost.
  constexpr std::int64_t kPerStep = 2048;
  const Heads& heads = call.model.heads;
  const std::int64_t states = std::ssize(call.sequences) * (call.pool ? call.pool->width() : 1);
  return saturating_product(
      {call.tokens() + states, heads.v, kPerStep + std::int64_t{4} * heads.k_size * heads.v_size});
}

std::int64_t work_of(const Case& c) {
  std::int64_t sum = 0;
  for (const Call& call : c.calls) sum = saturating_sum(sum, work_of(call));
  return sum;
}

std::vector<CallSizes> sizes_of(const Case& c) {
  std::vector<CallSizes> all;
  for (const Call& call : c.calls) {
    const Heads& heads = call.model.heads;
    CallSizes& sizes = all.emplace_back(CallSizes{.items = std::ssize(call.sequences),
                                                  .requests = std::ssize(call.sequences),
                                                  .dtype = call.model.dtype,
                                                  .v_size = heads.v_size,
                                                  .quantities = {{Quantity::q_heads, heads.v},
                                                                 {Quantity::kv_heads, heads.qk},
                                                                 {Quantity::group, heads.group()},
                                                                 {Quantity::head_dim, heads.k_size}}});
    if (call.pool) sizes.quantities[Quantity::page_id] = largest_slot(call);
    for (const Sequence& sequence : call.sequences) sizes.lengths.push_back({sequence.len});
  }
  return all;
}

std::vector<Configuration> configurations_in(const Case& c) {
  using enum Feature;
  constexpr Features kOnlyData{several_requests, empty_requests, strong_decay,  growing_state, stream, scale,
                               null_slots,       far_offsets,    pooled_prefill};
  std::vector<Configuration> all;
  for (const Call& call : c.calls) {
    const auto [qk, v, k_size, v_size] = call.model.heads;
    Configuration& one = all.emplace_back(Configuration{static_cast<int>(call.model.dtype), qk, v, k_size,
                                                        v_size, call.pool ? call.pool->drafts : 0});
    const Features used = features_used(call);
    for (const Feature feature : (kDeltaFeatures - kOnlyData).members())
      one.push_back(used.has(feature) ? 1 : 0);
  }
  return all;
}

}  // namespace attnfuzz::delta
