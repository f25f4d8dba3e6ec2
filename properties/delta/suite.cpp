// The properties of the delta rule, and the fixed cases with which a run starts.
#include "properties/delta/engine.hpp"
#include "properties/delta/operation.hpp"

namespace attnfuzz::delta {
namespace {

Case draw_one_call(Choices& choices, const Contract& contract, Size largest) {
  return {{draw_call(choices, contract, largest)}};
}

Case draw_cuts(Choices& choices, const Contract& contract, Size largest) {
  Call whole = draw_outline(choices, contract, largest, {Feature::initial_state, Feature::final_state});
  set_lengths(whole, draw_lengths(choices, contract, whole, largest), contract);
  draw_states(choices, contract, whole);
  draw_placement(choices, contract, whole);
  const bool is_stepwise = longest_allowed(whole, contract) <= kMostDrafts;
  // If a call can hold only a few tokens, the pieces are whole calls, and the sequences go on from one to the
  // next.
  std::vector<Sequence> left = whole.sequences;
  Case c;
  for (int pieces = choices.between(2, 4); pieces > 0; --pieces) {
    Call piece = whole;
    piece.sequences.clear();
    const int common = choices.between(1, whole.longest());
    for (Sequence& rest : left) {
      const int wanted = whole.packed ? choices.between(1, rest.len) : common;
      const int tokens = pieces == 1 || is_stepwise ? rest.len : std::min(wanted, rest.len);
      if (tokens == 0) continue;
      piece.sequences.push_back(rest);
      piece.sequences.back().len = tokens;
      rest.start += tokens;
      rest.len -= is_stepwise ? 0 : tokens;
      rest.is_new = false;
      if (whole.pool && whole.pool->drafts > 0 && rest.slots[tokens - 1] != kNoSlot) rest.accepted = tokens;
    }
    if (!std::ranges::all_of(piece.sequences, &Sequence::is_padding)) c.calls.push_back(std::move(piece));
  }
  return c;
}

Case draw_packed_and_apart(Choices& choices, const Contract& contract, Size largest) {
  Call packed = draw_outline(choices, contract, largest, {Feature::packed});
  set_lengths(packed, draw_lengths(choices, contract, packed, largest, 2), contract);
  // Each sequence must start from the same state both times.
  for (Sequence& sequence : packed.sequences) sequence.is_new = packed.initial_state && sequence.len > 0;
  Case c{{packed}};
  for (const Sequence& sequence : packed.sequences) {
    if (sequence.len == 0 || c.calls.size() > 4) continue;
    Call& alone = c.calls.emplace_back(packed);
    alone.sequences = {sequence};
    alone.packed = contract.always.has(Feature::packed);
  }
  return c;
}

Case draw_with_empty_sequences(Choices& choices, const Contract& contract, Size largest) {
  Call call = draw_outline(choices, contract, largest,
                           {Feature::packed, Feature::initial_state, Feature::final_state});
  std::vector<int> lengths = draw_lengths(choices, contract, call, largest, 2);
  const auto longest = std::ranges::max_element(lengths) - lengths.begin();
  lengths[(longest + choices.between(1, static_cast<int>(lengths.size()) - 1)) % std::ssize(lengths)] = 0;
  set_lengths(call, lengths, contract);
  draw_states(choices, contract, call);
  return {{call}};
}

Case draw_engine_steps(Choices& choices, const Contract& contract, Size largest) {
  Engine engine(choices, contract, largest);
  const int steps = choices.between(2, largest == Size::tiny ? 4 : 12);
  Case c;
  for (int actions = 0; c.calls.empty() || (std::ssize(c.calls) < steps && actions < 20 * steps); ++actions) {
    const EngineAction action = engine.draw_action(choices);
    if (action.kind == EngineAction::Kind::execute) {
      Case longer = c;
      std::ranges::move(engine.next_calls(), std::back_inserter(longer.calls));
      if (!c.calls.empty() && work_of(longer) > contract.max_work) break;
      c = std::move(longer);
    }
    engine.apply(action);
  }
  return c;
}

/// A plain call that also passes both states, and reaches into a third chunk of 64 if it can.
Call long_call(const Contract& contract) {
  Call call = plain_call(contract);
  for (const Feature feature :
       (contract.features & Features{Feature::initial_state, Feature::final_state}).members())
    add_feature(call, feature, contract);
  set_lengths(call, {150}, contract);
  return call;
}

}  // namespace

std::vector<Property> properties_of(Operation /*operation*/) {
  using enum Feature;
  using Own = PropertyOf<Operation>;
  const auto has_room = [](const Contract& contract) { return contract.max_batch > 1; };
  return {Own{"follows-recurrence",
              "the output and the stored states are those of the plain recurrence",
              5,
              {},
              draw_one_call},
          Own{"cut-anywhere",
              "cutting sequences anywhere and passing their states on changes nothing",
              2,
              {initial_state, final_state},
              draw_cuts},
          Own{"packed-or-apart",
              "packed sequences get the same results as in calls of their own",
              1,
              {packed, several_requests},
              draw_packed_and_apart,
              has_room},
          Own{"empty-keeps-state",
              "a sequence without tokens keeps its state exactly",
              1,
              {empty_requests, initial_state, final_state},
              draw_with_empty_sequences,
              has_room},
          Own{"state-engine",
              "every step is right as requests are admitted, drafted, rolled back and freed",
              2,
              {initial_state, final_state},
              draw_engine_steps}};
}

std::vector<DirectedCase> directed_cases(const Contract& contract) {
  std::vector<Call> calls{plain_call(contract)};
  for (const Feature feature : (contract.features - contract.always).members())
    add_feature(calls.emplace_back(plain_call(contract)), feature, contract);
  for (const Dtype dtype : contract.dtypes.members()) {
    for (const Keys keys : every<Keys>()) {
      Call& call = calls.emplace_back(long_call(contract));
      call.model.dtype = dtype;
      call.values = {.keys = keys, .decay = 0.03125F};
    }
    if (!contract.has(Feature::l2norm)) continue;
    Call& call = calls.emplace_back(plain_call(contract));
    call.model.dtype = dtype;
    add_feature(call, Feature::l2norm, contract);
    call.values = {.keys = Keys::one_hot, .short_rows = true};
  }
  // A kernel is often compiled for each head size, and the random configurations are too few to reach them
  // all.
  for (const int size : contract.head_dims.listed) {
    Call& call = calls.emplace_back(long_call(contract));
    call.model.heads.k_size = call.model.heads.v_size = size;
    while (work_of(call) > contract.max_work && call.tokens() > 1)
      set_lengths(call, {static_cast<int>(call.tokens() / 2)}, contract);
  }
  constexpr int kPastAGrid = 65'537;
  Call& many = calls.emplace_back(plain_call(contract));
  const int heads = std::min(32, contract.max_heads);
  many.model.heads = {heads, heads, contract.head_dims.nearest(1), contract.head_dims.nearest(1)};
  many.packed = contract.has(Feature::packed);
  if (many.pool) many.pool->drafts = std::min(many.pool->drafts, 1);
  set_lengths(many, std::vector(std::min(kPastAGrid / heads + 1, contract.max_batch), 1), contract);

  std::vector<DirectedCase> directed;
  for (const Call& call : calls) {
    const Case c{{call}};
    const bool is_new = std::ranges::count(directed, attnfuzz::Case(c), &DirectedCase::c) == 0;
    if (is_new && is_valid(c) && !violation(contract, c)) directed.push_back({c, features_used(c)});
  }
  return directed;
}

}  // namespace attnfuzz::delta
