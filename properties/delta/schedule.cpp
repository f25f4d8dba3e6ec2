// Decides which turns of a run get the sizes of a real model, and draws those calls.
#include "properties/case_gen.hpp"
#include "properties/delta/draw.hpp"
#include "properties/delta/operation.hpp"

namespace attnfuzz::delta {
namespace {

/// The linear-attention layers of Qwen3-Next, of Qwen3.5's largest and smallest models, of Kimi Linear, and
/// of OLMo Hybrid.
constexpr std::array kRealHeads{Heads{16, 32, 128, 128}, Heads{16, 64, 128, 128}, Heads{16, 16, 128, 128},
                                Heads{32, 32, 128, 128}, Heads{30, 30, 96, 192}};

/// One configuration in so many is a real model's. These are primes, so that such calls spread over the
/// shards.
constexpr std::int64_t kPeriod = 7;
constexpr std::int64_t kSlowPeriod = 29;

std::int64_t elements_of(const Call& call) {
  const Heads& heads = call.model.heads;
  const std::int64_t states = std::ssize(call.sequences) * (call.pool ? call.pool->width() : 2);
  return states * call.model.state_size() +
         call.tokens() *
             (2 * heads.qk * heads.k_size + heads.v * (2 * heads.v_size + call.model.rule.gate_size(heads)));
}

/// Tensor parallelism divides the heads, and a slow device gets more of it.
Heads draw_real_heads(Choices& choices, const Contract& contract, const RunScale& scale) {
  Heads heads = choices.pick(kRealHeads);
  if (!contract.has(Feature::gqa)) heads.qk = heads.v;
  heads.k_size = contract.head_dims.nearest(heads.k_size);
  heads.v_size = contract.has(Feature::v_head_size) ? contract.head_dims.nearest(heads.v_size) : heads.k_size;
  const int ranks = scale.speed == Speed::gpu ? choices.pick({1, 1, 2, 4, 8}) : choices.pick({16, 8, 32});
  const int group = std::min(heads.group(), contract.max_heads);
  heads.qk = std::clamp(heads.qk / ranks, 1, contract.max_heads / group);
  heads.v = heads.qk * group;
  return heads;
}

/// Draws one long prompt, a batch of prompts, or a batch of decodes or drafts with perhaps a few chunks among
/// them.
std::vector<int> draw_step(Choices& choices, const Contract& contract, const Call& call) {
  const bool may_batch = contract.has(Feature::several_requests);
  const int longest = longest_allowed(call, contract);
  const int kind = longest <= kMostDrafts ? 2 : choices.between(0, may_batch ? 3 : 0);
  if (kind == 0) return {draw_length(choices, std::min(longest, choices.pick({4096, 16384, 65536})))};
  const int count = may_batch ? std::min(choices.between(2, kind == 1 ? 24 : 300), contract.max_batch) : 1;
  const int most = std::min(longest, kind == 1 ? 1024 : longest <= kMostDrafts ? longest : 1);
  std::vector<int> lengths(count, choices.between(1, most));
  DerivedChoices each(choices);
  for (int& length : lengths) {
    if (call.packed)
      length =
          kind == 3 && each.one_in(32) ? draw_length(each, std::min(longest, 2048)) : draw_length(each, most);
  }
  return lengths;
}

Call draw_real_call(Choices& choices, const Contract& contract, const Budget& budget) {
  Call call = draw_outline(choices, contract, Size::medium);
  // A state that grows for thousands of tokens leaves the range of fp16.
  call.values.decay = std::abs(call.values.decay);
  std::vector<int> lengths = draw_step(choices, contract, call);
  for (;;) {
    set_lengths(call, lengths, contract);
    if ((work_of(call) <= budget.work && 2 * elements_of(call) <= budget.elements) || call.tokens() == 1)
      break;
    if (call.tokens() < 8 * std::ssize(lengths) && lengths.size() > 1) {
      lengths.resize(lengths.size() * 2 / 3);
    } else {
      for (int& length : lengths) length = std::max(length * 2 / 3, 1);
    }
  }
  draw_states(choices, contract, call);
  draw_placement(choices, contract, call);
  return call;
}

}  // namespace

DrawnCase draw_turn(const Contract& contract, const Turn& turn) {
  const std::int64_t number = contract.compiles() ? configuration_number(turn.number, contract) : turn.number;
  const bool is_real =
      turn.main != nullptr && (number + 1) % (turn.scale.is_slow ? kSlowPeriod : kPeriod) == 0;
  if (!is_real && !contract.compiles()) return turn.draw_any();
  RandomChoices of_model(random_for(turn.seed, ~static_cast<std::uint64_t>(number)));
  Model model = draw_model(of_model, contract, Size::medium);
  if (is_real) model.heads = draw_real_heads(of_model, contract, turn.scale);
  keep_apart(model, contract, number);
  turn.choices.configuration = model;
  if (!is_real) return turn.draw_any();
  return {.property = turn.main,
          .c = Case{{draw_real_call(turn.choices, contract, turn.scale.usual)}},
          .is_large = true};
}

}  // namespace attnfuzz::delta
