#include "properties/delta/edits.hpp"

#include "support/saturating.hpp"

namespace attnfuzz::delta {
namespace {

/// The member that is all there is to a feature, if it has one.
bool* switch_of(Call& call, Feature feature) {
  Model& model = call.model;
  switch (feature) {
    case Feature::l2norm: return &model.rule.l2norm;
    case Feature::beta_sigmoid: return &model.rule.beta_sigmoid;
    case Feature::negative_eigenvalues: return &model.rule.negative_eigenvalues;
    case Feature::narrow_gate: return &model.narrow_gate;
    case Feature::wide_beta: return &model.wide_beta;
    case Feature::narrow_state: return &model.narrow_state;
    case Feature::v_first: return &model.v_first;
    default: return nullptr;
  }
}

std::vector<int> lengths_of(const Call& call) {
  std::vector<int> lengths(call.sequences.size());
  std::ranges::transform(call.sequences, lengths.begin(), &Sequence::len);
  return lengths;
}

int other_size(const Sizes& sizes, int size) {
  const int smaller = sizes.nearest(size / 2);
  return smaller != size ? smaller : sizes.nearest(2 * size);
}

void add_pool(Call& call, const Contract& contract) {
  if (call.pool) return;
  call.initial_state = call.final_state = true;
  call.pool = Pool{.drafts = contract.always.has(Feature::drafts) ? 4 : 0,
                   .has_initial_state = contract.always.has(Feature::has_initial_state)};
  set_lengths(call, lengths_of(call), contract);
}

void add_pool_feature(Call& call, Feature feature, const Contract& contract) {
  add_pool(call, contract);
  Pool& pool = *call.pool;
  switch (feature) {
    case Feature::drafts:
      pool.drafts = 4;
      set_lengths(call, std::vector(call.sequences.size(), 3), contract);
      call.sequences.front().accepted = 2;
      return;
    case Feature::null_slots:
      if (contract.has(Feature::several_requests))
        set_count(call, static_cast<int>(call.sequences.size()) + 1);
      if (call.sequences.size() > 1) std::ranges::fill(call.sequences.back().slots, kNoSlot);
      return;
    case Feature::has_initial_state:
      pool.has_initial_state = true;
      call.sequences.front().is_new = true;
      return;
    case Feature::padded_slots: pool.pad = std::int64_t{3} * contract.alignment; return;
    case Feature::far_offsets: return move_slots(call, pool.slots + slots_to_reach(call, kFarOffset));
    default: return;
  }
}

void set_gate(Call& call, Gate gate) {
  call.model.rule.gate = gate;
  call.model.rule.lower_bound = kUsualLowerBound;
  call.values.decay = std::abs(call.values.decay);
}

void drop_pool_feature(Call& call, Feature feature) {
  Pool& pool = *call.pool;
  switch (feature) {
    case Feature::state_pool:
    case Feature::drafts:
      for (Sequence& sequence : call.sequences) {
        sequence.slots = feature == Feature::drafts ? std::vector{sequence.first_slot()} : std::vector<int>{};
        sequence.accepted = 1;
      }
      pool.drafts = 0;
      if (feature == Feature::state_pool) call.pool.reset();
      return;
    case Feature::pooled_prefill:
      for (Sequence& sequence : call.sequences) sequence.len = std::min(sequence.len, pool.width());
      return;
    case Feature::null_slots:
    case Feature::far_offsets:
      if (features_used(call).has(feature)) renumber_slots(call);
      return;
    case Feature::has_initial_state: pool.has_initial_state = false; return;
    case Feature::padded_slots: pool.pad = 0; return;
    default: return;
  }
}

}  // namespace

int longest_allowed(const Call& call, const Contract& contract) {
  const bool is_limited = call.pool && (call.pool->drafts > 0 || !contract.has(Feature::pooled_prefill));
  return std::min(contract.max_len, is_limited ? call.pool->width() : kMostTokens);
}

void renumber_slots(Call& call) {
  if (!call.pool) return;
  int slot = static_cast<int>(call.sequences.size()) * call.pool->width();
  call.pool->slots = slot + 1;
  for (Sequence& sequence : call.sequences) {
    sequence.slots.resize(call.pool->width());
    sequence.accepted = std::min(sequence.accepted, call.pool->width());
    for (int& one : sequence.slots) one = slot--;
  }
}

int slots_to_reach(const Call& call, std::int64_t offset) {
  // This leaves room for the slots that a call puts beyond them.
  constexpr std::int64_t kMost = INT_MAX - kMostSequences * kMostDrafts * 2;
  return static_cast<int>(std::min(ceil_div(offset, call.slot_stride()), kMost));
}

void move_slots(Call& call, int largest) {
  int present = 0;
  for (const Sequence& sequence : call.sequences)
    present = std::max(present, std::ranges::max(sequence.slots));
  for (Sequence& sequence : call.sequences) {
    // A slot that would become negative gets a value that validation refuses, and not the one for none.
    for (int& slot : sequence.slots)
      slot = slot == kNoSlot ? slot : largest >= present - slot ? largest - (present - slot) : INT_MIN;
  }
  call.pool->slots = largest + 1;
}

void set_lengths(Call& call, const std::vector<int>& lengths, const Contract& contract) {
  call.sequences.clear();
  for (const int length : lengths) {
    call.sequences.push_back({.id = static_cast<int>(call.sequences.size()),
                              .len = std::min(length, longest_allowed(call, contract))});
  }
  renumber_slots(call);
}

void set_count(Call& call, int count) {
  const bool grows = count > std::ssize(call.sequences);
  Sequence added = call.sequences.back();
  added.id = std::ranges::max(call.sequences, {}, &Sequence::id).id;
  call.sequences.resize(std::min<std::size_t>(call.sequences.size(), count));
  while (std::ssize(call.sequences) < count) {
    ++added.id;
    for (int& slot : added.slots) slot = slot == kNoSlot ? slot : call.pool->slots++;
    call.sequences.push_back(added);
  }
  if (grows && call.pool && call.pool->slots * call.slot_stride() > kLargestPool) renumber_slots(call);
}

void pad_rows(Call& call, Tensor tensor, int steps, const Contract& contract) {
  Layout& layout = call.layout(tensor);
  const std::int64_t step = std::max(contract.alignment / bytes_of(call.dtype_of(tensor)), 1);
  const Geometry geometry = geometry_of(call, tensor);
  if (geometry.axes.back() == Axis::column) {
    const std::int64_t row = geometry.sizes[Axis::column] * (1 + layout.pad[Axis::column]);
    layout.pad[layout.order.empty() ? Axis::head : layout.order[2]] = round_up(row, step) - row;
  }
  layout.pad[Axis::token] += steps * step;
}

Call plain_call(const Contract& contract) {
  const int size = contract.head_dims.nearest(64);
  const int heads = std::min(2, contract.max_heads);
  Call call{
      .model = {.dtype = contract.dtypes.has(Dtype::bf16) ? Dtype::bf16 : contract.dtypes.members().front(),
                .heads = {heads, heads, size, size}}};
  set_lengths(call, {19}, contract);
  for (const Feature feature : contract.always.members()) add_feature(call, feature, contract);
  return call;
}

void add_feature(Call& call, Feature feature, const Contract& contract) {
  if (kPoolFeatures.has(feature)) return add_pool_feature(call, feature, contract);
  Model& model = call.model;
  if (bool* on = switch_of(call, feature)) *on = true;
  switch (feature) {
    case Feature::narrow_state:
    case Feature::v_first:
      call.initial_state = contract.has(Feature::initial_state);
      call.final_state = contract.has(Feature::final_state);
      return;
    case Feature::channel_gate: model.rule.channel_gate = true; return;
    case Feature::softplus_gate: return set_gate(call, Gate::softplus);
    case Feature::bounded_gate: return set_gate(call, Gate::bounded);
    case Feature::scale: model.rule.scale = 0.3F; return;
    case Feature::gqa:
      model.heads.qk = contract.max_heads >= 4 ? 2 : 1;
      model.heads.v = std::min(2 * model.heads.qk, contract.max_heads);
      return;
    case Feature::v_head_size:
      model.heads.v_size = other_size(contract.head_dims, model.heads.k_size);
      return;
    case Feature::strong_decay: call.values.decay = 8; return;
    case Feature::growing_state: call.values.decay = model.rule.gate == Gate::log ? -0.02F : 0; return;
    case Feature::packed: call.packed = true; return;
    case Feature::initial_state: call.initial_state = true; return;
    case Feature::final_state: call.final_state = true; return;
    case Feature::several_requests: return set_count(call, std::min(3, contract.max_batch));
    case Feature::empty_requests:
      call.packed = true;
      call.initial_state = contract.has(Feature::initial_state);
      call.final_state = contract.has(Feature::final_state);
      return set_lengths(call, contract.max_batch > 2 ? std::vector{5, 0, 9} : std::vector{0, 9}, contract);
    case Feature::strides:
      for (const Tensor tensor : every<Tensor>())
        pad_rows(call, tensor, 1 + static_cast<int>(tensor), contract);
      return;
    case Feature::stream: call.launch = Launch::stream; return;
    default: return;
  }
}

void keep_apart(Model& model, const Contract& contract, std::uint64_t turn) {
  Call call{model};
  for (const Features set : contract.apart) {
    const std::vector<Feature> optional = (set - contract.always).members();
    if (features_used(call).has_all(set) && !optional.empty())
      drop_feature(call, optional[turn % optional.size()]);
  }
  model = call.model;
}

void drop_feature(Call& call, Feature feature) {
  if (kPoolFeatures.has(feature) && call.pool) return drop_pool_feature(call, feature);
  Model& model = call.model;
  if (bool* on = switch_of(call, feature)) *on = false;
  if (!features_used(call).has(feature)) return;
  switch (feature) {
    case Feature::channel_gate:
      model.rule.channel_gate = false;
      call.layout(Tensor::g) = {};
      return;
    case Feature::softplus_gate:
    case Feature::bounded_gate: return set_gate(call, Gate::log);
    case Feature::scale: return model.rule.scale.reset();
    case Feature::gqa: model.heads.qk = model.heads.v; return;
    case Feature::v_head_size: model.heads.v_size = model.heads.k_size; return;
    case Feature::strong_decay:
    case Feature::growing_state:
      model.rule.lower_bound = kUsualLowerBound;
      call.values.decay = std::clamp(call.values.decay, 0.0F, 1.0F);
      return;
    case Feature::packed: call.packed = false; return;
    case Feature::initial_state:
      call.initial_state = false;
      for (Sequence& sequence : call.sequences) sequence.is_new = false;
      return;
    case Feature::final_state: call.final_state = false; return;
    case Feature::several_requests:
      call.sequences = {std::ranges::max(call.sequences, {}, &Sequence::len)};
      return;
    case Feature::empty_requests:
      std::erase_if(call.sequences, [](const Sequence& one) { return one.len == 0; });
      return;
    case Feature::strides: call.layouts = {}; return;
    case Feature::stream: call.launch = Launch::default_stream; return;
    default: return;
  }
}

}  // namespace attnfuzz::delta
