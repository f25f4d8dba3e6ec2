// Fuzzes the bundled sparse kernels with lists of keys that the input spells out. The harness lays out all
// other tensors, and the oracle, which never sees a list, judges each row on its gathered keys.
#include <fmt/format.h>

#include <deque>

#include "fuzz/attention/list_model.hpp"
#include "fuzz/linked_subject.hpp"
#include "fuzz/target.hpp"
#include "harness/attention/judging.hpp"
#include "harness/attention/observed.hpp"
#include "harness/attention/stages/gather.hpp"
#include "properties/attention/generate/draw.hpp"

namespace attnfuzz::fuzz {
namespace {

/// run_on_lists() gets its arguments through this, because a subject's callbacks are plain function pointers.
struct ListSubstitution {
  const AttnfuzzSubject* subject;
  const ChosenLists* lists;
};
thread_local ListSubstitution list_substitution;

AttnfuzzStatus run_on_lists(void* state, const AttnfuzzCall* original, AttnfuzzReason* reason) {
  // A copy's arrays have no spare room, so AddressSanitizer sees a read just past one.
  ChosenLists lists = *list_substitution.lists;
  AttnfuzzCall call = *original;
  call.indices.data = lists.indices.data();
  call.indices.shape[call.indices.ndim - 1] = lists.width;
  call.topk_length.data = lists.lengths.empty() ? nullptr : lists.lengths.data();
  return list_substitution.subject->run(state, &call, reason);
}

/// Limits the heads and the rows, so that the time and the input's bytes are spent on entries.
attention::Contract for_lists(attention::Contract contract) {
  contract.head_dims = {.listed = {8, 32}};
  std::erase_if(contract.scaled_formats,
                [](const ScaledFormat& format) { return !ScaledRows::misfit(format, 32).empty(); });
  contract.max_heads = 4;
  contract.max_batch = 3;
  if (!contract.has(Feature::block_lists)) contract.max_q_len = 4;
  contract.features = contract.features - Features{Feature::mla_absorbed, Feature::v_head_size};
  return contract;
}

Outcome judge_on_lists(const Call& call, const ChosenLists& lists, const ObservedCall& seen) {
  const Gathered rows =
      gathered(call, make_inputs(call), [&](const Request& request, int row, const KeyList& /*seeded*/) {
        const std::vector<KeyList>& own = lists.meant[&request - call.requests.data()];
        return listed_keys(call, request, row, own[row / call.lists->block.rows]);
      });
  Outcome outcome;
  for (Verdict verdict : {judge_call(rows.call, seen.semantics, rows.inputs, seen.outputs, {}, false).verdict,
                          judge_statistics(rows.call, seen.semantics, rows.inputs, seen.outputs, {})}) {
    outcome.tally += verdict.tally;
    if (!verdict.mismatch || outcome.failure) continue;
    Mismatch& wrong = *verdict.mismatch;
    scatter(call, wrong.request, wrong.row);
    outcome.failure = Failure{fault_of(wrong), 0,
                              fmt::format("request {}, {}", wrong.request, describe(wrong, "row", false))};
  }
  return outcome;
}

class ListsTarget final : public Target {
 public:
  ListsTarget() {
    for (const AttnfuzzSubject* entry : linked_subjects("attention")) {
      const auto contract = parse_contract(contract_text_of(*entry)).as<attention::Contract>();
      if (!contract.always.has(Feature::key_lists)) continue;
      AttnfuzzSubject on_lists = *entry;
      on_lists.run = run_on_lists;
      entries_.push_back(entry);
      contracts_.push_back(for_lists(contract));
      subjects_.emplace_back(on_lists);
    }
  }

  std::vector<std::string> kinds() const override {
    return {"packed-keys", "paged-keys", "packed-blocks", "paged-blocks"};
  }

  Execution run(std::string_view bytes) override {
    const Input input = decode(bytes);
    Outcome judged;
    Observer observer{.other_judge = [&](const std::any& seen) {
      if (!judged.failure)
        judged = judge_on_lists(input.call, input.lists, std::any_cast<const ObservedCall&>(seen));
    }};
    list_substitution = {entries_[input.subject], &input.lists};
    const Outcome ran = subjects_[input.subject].run(attention::Case{{input.call}}, &observer);
    list_substitution = {};
    const Outcome& outcome = ran.failure ? ran : judged;
    return {input.kind(), outcome, outcome.failure || outcome.tally.judged > 0};
  }

  /// It gives no case, because one would have other lists.
  Shown show(std::string_view bytes) const override {
    const Input input = decode(bytes);
    return {input.kind(), fmt::format("{}\n{}\non {}", compact_case_text(attention::Case{{input.call}}),
                                      describe(input.lists), subjects_[input.subject].name())};
  }

 private:
  struct Input {
    std::size_t subject = 0;
    Call call;
    ChosenLists lists;

    std::size_t kind() const { return (call.lists->has_blocks() ? 2 : 0) + (call.placement.paging ? 1 : 0); }
  };

  Input decode(std::string_view bytes) const {
    // The call has a fixed share of the bytes, so that the entries stay in place however many it takes.
    constexpr std::size_t kCallBytes = 128;
    ByteChoices for_call(bytes.substr(0, kCallBytes));
    ByteChoices for_entries(bytes.substr(std::min(bytes.size(), kCallBytes)));
    Input input{for_call.below(subjects_.size())};
    input.call = draw_call(for_call, contracts_[input.subject], Size::tiny);
    input.call.lists = KeyLists{.block = input.call.lists->block};
    input.lists = choose_lists(for_entries, input.call);
    return input;
  }

  std::vector<const AttnfuzzSubject*> entries_;
  std::vector<attention::Contract> contracts_;
  std::deque<LinkedSubject> subjects_;
};

}  // namespace

std::unique_ptr<Target> key_lists() { return std::make_unique<ListsTarget>(); }

}  // namespace attnfuzz::fuzz
