// Fuzzes the bundled kernels of the delta rule with tables of slots and accepted counts that the input spells
// out. Several calls share one small pool, so most of them read what an earlier one has stored.
#include <deque>

#include "fuzz/linked_subject.hpp"
#include "fuzz/target.hpp"
#include "problem/delta/contract.hpp"

namespace attnfuzz::fuzz {
namespace {

constexpr int kPoolSlots = 12;

/// Takes the slot that the input names or, if the call already uses that one, none.
int spelled_slot(Choices& choices, std::array<bool, kPoolSlots>& taken) {
  const int slot = choices.between(0, kPoolSlots);
  return slot == kPoolSlots || std::exchange(taken.at(slot), true) ? delta::kNoSlot : slot;
}

delta::Call spelled_call(Choices& choices, const delta::Contract& contract, delta::Call call) {
  delta::Pool& pool = *call.pool;
  pool.drafts = contract.has(Feature::drafts) ? choices.between(0, 4) : 0;
  pool.has_initial_state = choices.one_in(2);
  std::array<bool, kPoolSlots> taken{};
  for (int n = 0, count = choices.between(1, 4); n < count; ++n) {
    delta::Sequence& sequence = call.sequences.emplace_back(delta::Sequence{.id = n});
    sequence.len = choices.between(n == 0 ? 1 : 0, pool.drafts > 0 ? pool.drafts : 20);
    sequence.accepted = choices.between(1, pool.width());
    sequence.is_new = choices.one_in(4) && sequence.len > 0;
    for (int column = 0; column < pool.width(); ++column)
      sequence.slots.push_back(spelled_slot(choices, taken));
    if (sequence.is_padding()) std::ranges::fill(sequence.slots, delta::kNoSlot);
  }
  return call;
}

class SlotsTarget final : public Target {
 public:
  SlotsTarget() {
    for (const AttnfuzzSubject* entry : linked_subjects("delta")) subjects_.emplace_back(*entry);
  }

  std::vector<std::string> kinds() const override {
    std::vector<std::string> kinds(subjects_.size());
    std::ranges::transform(subjects_, kinds.begin(), &LinkedSubject::name);
    return kinds;
  }

  Execution run(std::string_view bytes) override {
    const auto [subject, c] = decode(bytes);
    Execution execution{subject, subjects_[subject].run(c)};
    execution.reached = execution.outcome.failure || execution.outcome.tally.judged > 0;
    execution.tested.add(sizes_of(c));
    return execution;
  }

  Shown show(std::string_view bytes) const override {
    const auto [subject, c] = decode(bytes);
    return {subject, "on " + subjects_[subject].name(), c, subjects_[subject].name()};
  }

 private:
  std::pair<std::size_t, delta::Case> decode(std::string_view bytes) const {
    ByteChoices choices(bytes);
    const std::size_t subject = choices.below(subjects_.size());
    const auto& contract = subjects_[subject].contract().as<delta::Contract>();
    const int size = contract.head_dims.nearest(8);
    delta::Call model{
        .model = {.heads = {1, 2, size, size}}, .packed = true, .initial_state = true, .final_state = true};
    model.model.v_first = choices.one_in(2);
    model.model.narrow_state = choices.one_in(4);
    model.pool = delta::Pool{.slots = kPoolSlots, .pad = std::int64_t{8} * choices.between(0, 1)};
    model.values.filler = choices.pick({Filler::nan, Filler::loud});
    model.guard = choices.pick({Guard::after, Guard::before});
    delta::Case c;
    for (int calls = choices.between(1, 5); calls > 0; --calls) {
      ++model.values.seed;
      c.calls.push_back(spelled_call(choices, contract, model));
    }
    return {subject, std::move(c)};
  }

  std::deque<LinkedSubject> subjects_;
};

}  // namespace

std::unique_ptr<Target> state_slots() { return std::make_unique<SlotsTarget>(); }

}  // namespace attnfuzz::fuzz
