#include "properties/delta/draw.hpp"

#include <numeric>

namespace attnfuzz::delta {
namespace {

/// A random call gets enough work for this many tokens, which reach into a third chunk of 64.
constexpr int kWantedTokens = 140;

std::int64_t work_budget(const Contract& contract, Size largest) {
  return std::min(contract.max_work, std::int64_t{1} << (largest == Size::tiny    ? 19
                                                         : largest == Size::small ? 22
                                                                                  : 23));
}

std::int64_t work_per_token(const Model& model) {
  return work_of(Call{.model = model, .sequences = {{.len = 0}}});
}

int draw_size(Choices& choices, const Sizes& sizes, Size largest) {
  if (largest == Size::tiny) return sizes.nearest(choices.between(1, 32));
  if (choices.one_in(4)) {
    // Each listed size gets the same share, however close its neighbours are.
    if (!sizes.listed.empty()) return sizes.listed[choices.below(sizes.listed.size())];
    return sizes.nearest(choices.between(1, choices.one_in(4) ? 256 : 96));
  }
  return sizes.nearest(choices.pick({32, 16, 16, 32, 64, 64, 48, 128, 96, 128, 256}));
}

Heads draw_heads(Choices& choices, const Contract& contract, Size largest) {
  Heads heads;
  heads.k_size = heads.v_size = draw_size(choices, contract.head_dims, largest);
  if (uses(choices, contract, Feature::v_head_size, 3))
    heads.v_size = draw_size(choices, contract.head_dims, largest);
  const std::int64_t affordable =
      work_budget(contract, largest) / (kWantedTokens * work_per_token({.heads = heads}));
  // The mapping of grouped heads shows only with two groups of two.
  const int most =
      std::min(contract.max_heads,
               static_cast<int>(std::clamp<std::int64_t>(affordable, choices.one_in(4) ? 4 : 2, 12)));
  const int group = uses(choices, contract, Feature::gqa, 3) ? std::min(choices.pick({2, 2, 3, 4}), most) : 1;
  heads.qk = group > 1 && choices.one_in(2) ? most / group : choices.between(1, most / group);
  heads.v = heads.qk * group;
  return heads;
}

Rule draw_rule(Choices& choices, const Contract& contract) {
  using enum Feature;
  Rule rule;
  rule.channel_gate = uses(choices, contract, channel_gate, 2);
  if (uses(choices, contract, softplus_gate, 4)) rule.gate = Gate::softplus;
  if (uses(choices, contract, bounded_gate, 5) && !contract.always.has(softplus_gate))
    rule.gate = Gate::bounded;
  if (rule.gate == Gate::bounded) rule.lower_bound = choices.pick({kUsualLowerBound, -1.0F, -2.5F});
  rule.l2norm = uses(choices, contract, l2norm, 2);
  rule.beta_sigmoid = uses(choices, contract, beta_sigmoid, 3);
  rule.negative_eigenvalues = uses(choices, contract, negative_eigenvalues, 5);
  if (uses(choices, contract, scale, 3)) rule.scale = choices.pick({1.0F, 0.3F, 0.04F, 1.7F});
  return rule;
}

void draw_layout(Choices& choices, const Contract& contract, Tensor tensor, Call& call) {
  Layout& layout = call.layout(tensor);
  const int step = std::max(contract.alignment / bytes_of(call.dtype_of(tensor)), 1);
  std::vector<Axis> order = axes_of(call.model, tensor);
  const bool has_columns = order.back() == Axis::column;
  if (choices.one_in(4)) {
    std::swap(order[1], order[2]);
    layout.order = order;
  }
  if (has_columns && contract.strided_columns && choices.one_in(4))
    layout.pad[Axis::column] = choices.between(1, 2);
  pad_rows(call, tensor, choices.pick({1, 0, 5}), contract);
  layout.pad[Axis::batch] = std::int64_t{step} * choices.pick({0, 0, 3});
  layout.offset = std::int64_t{step} * choices.pick({0, 0, 1, 3});
}

void shuffle_slots(Choices& choices, const Contract& contract, Call& call) {
  const int first = contract.null_slot == 0 ? 1 : 0;
  std::vector<int> free(call.sequences.size() * call.pool->width() + choices.between(0, 3));
  std::iota(free.begin(), free.end(), first);
  call.pool->slots = first + static_cast<int>(free.size());
  DerivedChoices(choices).shuffle(free);
  for (Sequence& sequence : call.sequences) {
    for (int& slot : sequence.slots) {
      slot = free.back();
      free.pop_back();
    }
  }
  if (!uses(choices, contract, Feature::far_offsets, 16)) return;
  // An offset may wrap as a signed or as an unsigned number.
  const int far = slots_to_reach(call, kFarOffset << choices.between(0, 1));
  const Sequence* near = choices.one_in(2) && call.sequences.size() > 1 ? &call.sequences.front() : nullptr;
  for (Sequence& sequence : call.sequences) {
    for (int& slot : sequence.slots) slot += &sequence == near ? 0 : far;
  }
  call.pool->slots += far;
}

}  // namespace

bool uses(Choices& choices, const Contract& contract, Feature feature, int n) {
  return contract.always.has(feature) || (contract.has(feature) && choices.uses(feature, n));
}

bool mostly_uses(Choices& choices, const Contract& contract, Feature feature, int n) {
  return contract.always.has(feature) || (contract.has(feature) && choices.mostly_uses(feature, n));
}

Model draw_model(Choices& choices, const Contract& contract, Size largest) {
  if (const auto* fixed = std::any_cast<Model>(&choices.configuration)) return *fixed;
  Model model{.dtype = choices.pick(contract.dtypes.members())};
  model.heads = draw_heads(choices, contract, largest);
  model.rule = draw_rule(choices, contract);
  model.narrow_gate = uses(choices, contract, Feature::narrow_gate, model.rule.gate == Gate::log ? 6 : 2);
  model.wide_beta = uses(choices, contract, Feature::wide_beta, 3);
  model.narrow_state = uses(choices, contract, Feature::narrow_state, 5);
  model.v_first = uses(choices, contract, Feature::v_first, 2);
  keep_apart(model, contract, choices.below(6));
  return model;
}

Values draw_values(Choices& choices, const Contract& contract, const Rule& rule) {
  Values values{.seed = static_cast<std::uint32_t>(choices.below(1U << 16U))};
  values.keys = choices.one_in(3) ? Keys::one_hot : Keys::dense;
  if (values.keys == Keys::dense) values.likeness = choices.pick({0.0F, 0.0F, 0.5F, 0.3F, 0.75F, 1.0F});
  values.decay = choices.pick({0.25F, 0.0F, 0.005F, 0.005F, 0.05F, 0.05F, 0.25F, 1.0F});
  if (uses(choices, contract, Feature::strong_decay, 6)) values.decay = choices.pick({2.0F, 6.0F, 25.0F});
  if (uses(choices, contract, Feature::growing_state, 8) && rule.gate == Gate::log) values.decay = -0.002F;
  values.gates = choices.one_in(3) ? Gates::spikes : Gates::even;
  values.betas = choices.pick({Betas::uniform, Betas::uniform, Betas::steps, Betas::small});
  if (choices.one_in(6)) values.gain = choices.pick({64.0F, 0x1p-6F});
  values.zero_rows = choices.one_in(10);
  // Short rows widen the bound, which would then judge little on dense keys.
  values.short_rows = rule.l2norm && values.keys == Keys::one_hot && values.seed % 4 == 1;
  values.filler = choices.pick({Filler::loud, Filler::nan, Filler::nan, Filler::infinity, Filler::huge});
  return values;
}

Call draw_outline(Choices& choices, const Contract& contract, Size largest, Features needed) {
  using enum Feature;
  Call call{.model = draw_model(choices, contract, largest)};
  call.values = draw_values(choices, contract, call.model.rule);
  call.packed = mostly_uses(choices, contract, packed, 3) || needed.has(packed);
  call.initial_state = mostly_uses(choices, contract, initial_state, 4) || needed.has(initial_state);
  call.final_state = mostly_uses(choices, contract, final_state, 8) || needed.has(final_state);
  const bool must_pool = !(contract.always & kPoolFeatures).empty();
  if (!must_pool && !uses(choices, contract, state_pool, 2)) return call;
  call.initial_state = call.final_state = true;
  Pool& pool = call.pool.emplace();
  if (uses(choices, contract, drafts, 2)) pool.drafts = choices.pick({4, 2, 1, 3, 5, 8});
  if (uses(choices, contract, padded_slots, 3))
    pool.pad = std::int64_t{contract.alignment} * choices.pick({1, 7, 256});
  pool.has_initial_state = uses(choices, contract, has_initial_state, 2);
  return call;
}

int token_budget(const Call& call, const Contract& contract, Size largest) {
  const std::int64_t each = work_per_token(call.model);
  const std::int64_t usual = std::max<std::int64_t>(work_budget(contract, largest) / each,
                                                    largest == Size::tiny ? 20 : kWantedTokens);
  // Each sequence's states count too.
  return static_cast<int>(
      std::clamp<std::int64_t>(std::min(usual, contract.max_work / each * 3 / 4), 1, 1100));
}

int draw_length(Choices& choices, int most) {
  if (choices.one_in(3)) {
    const int chunk = choices.pick({16, 32, 64, 64});
    const int edge = chunk * choices.between(1, std::max(most / chunk, 1));
    if (const int length = edge + choices.between(-1, 1); length <= most) return length;
  }
  return choices.between(1, choices.one_in(3) ? std::min(most, 8) : most);
}

std::vector<int> draw_lengths(Choices& choices, const Contract& contract, const Call& call, Size largest,
                              int fewest) {
  const int budget = token_budget(call, contract, largest);
  const int allowed = longest_allowed(call, contract);
  const int width = call.pool ? call.pool->width() : 1;
  const int most = std::clamp(budget / 4 / width, fewest, allowed <= 8 || choices.one_in(8) ? 12 : 4);
  const bool has_several = fewest > 1 || mostly_uses(choices, contract, Feature::several_requests, 3);
  const int count = has_several ? std::min(choices.between(std::min(2, most), most), contract.max_batch) : 1;
  // One sequence may take most of the budget.
  const int longest = std::clamp(call.packed && count > 1 ? budget * 3 / 4 : budget / count, 1, allowed);
  std::vector<int> lengths(count, draw_length(choices, longest));
  if (!call.packed) return lengths;
  const bool has_empty = uses(choices, contract, Feature::empty_requests, 5);
  for (int n = 1, left = budget - lengths[0]; n < count; left -= lengths[n++])
    lengths[n] =
        has_empty && choices.one_in(2) ? 0 : draw_length(choices, std::clamp(left / (count - n), 1, allowed));
  choices.shuffle(lengths);
  return lengths;
}

void draw_states(Choices& choices, const Contract& contract, Call& call) {
  if (call.pool) shuffle_slots(choices, contract, call);
  const bool has_new =
      call.initial_state && choices.one_in(call.pool && call.pool->has_initial_state ? 1 : 3);
  const bool has_nulls = call.pool && uses(choices, contract, Feature::null_slots, 3);
  const Sequence* longest = &*std::ranges::max_element(call.sequences, {}, &Sequence::len);
  DerivedChoices each(choices);
  for (Sequence& sequence : call.sequences) {
    sequence.is_new = has_new && sequence.len > 0 && each.one_in(2);
    if (call.pool) sequence.accepted = each.between(1, call.pool->width());
    if (!has_nulls) continue;
    const bool is_padding = &sequence != longest && each.one_in(3);
    const int first = sequence.first_slot();
    for (int& slot : sequence.slots) slot = is_padding || (slot != first && each.one_in(4)) ? kNoSlot : slot;
  }
}

void draw_placement(Choices& choices, const Contract& contract, Call& call) {
  if (uses(choices, contract, Feature::strides, 3)) {
    for (const Tensor tensor : every<Tensor>()) {
      if (choices.one_in(2)) draw_layout(choices, contract, tensor, call);
    }
  }
  if (choices.one_in(4)) call.guard = Guard::before;
  if (uses(choices, contract, Feature::stream, 5)) call.launch = Launch::stream;
}

Call draw_call(Choices& choices, const Contract& contract, Size largest) {
  Call call = draw_outline(choices, contract, largest);
  set_lengths(call, draw_lengths(choices, contract, call, largest), contract);
  draw_states(choices, contract, call);
  draw_placement(choices, contract, call);
  return call;
}

}  // namespace attnfuzz::delta
