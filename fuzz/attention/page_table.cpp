// Fuzzes the kernel library's validation and conversion of block tables. If a table is valid, a kernel then
// reads the converted table, and the oracle, which never sees a table, judges the output.
#include <fmt/format.h>

#include <deque>
#include <stdexcept>

#include "fuzz/attention/table_model.hpp"
#include "fuzz/linked_subject.hpp"
#include "fuzz/target.hpp"
#include "properties/attention/generate/draw.hpp"

namespace attnfuzz::fuzz {
namespace {

using kernels::ConvertedTable;

/// A dense table is only validated. Its rows stay where they are, `width + row_gap` apart.
ConvertedTable through_library(const Table& t) {
  switch (t.form) {
    case Form::csr:
      return to_dense(kernels::CsrTable{t.indptr, t.indices, t.last_page_len, t.kv_lens},
                      {t.page_size, t.pool});
    case Form::tokens: return to_dense(kernels::TokenTable{t.entries, t.kv_lens, t.width, t.rows}, t.pool);
    case Form::dense: break;
  }
  const kernels::DenseTable dense{t.entries, t.kv_lens, t.width, t.row_gap};
  if (auto fault = validate_table(dense, {t.page_size, t.pool})) return {std::move(fault)};
  return {{}, t.entries, t.kv_lens, t.width + t.row_gap, t.page_size};
}

/// Changing a length or a width can make other entries invalid, and the refusal may name any of them.
std::string judge_refusal(const Meaning& meaning, const ConvertedTable& result) {
  const std::string wrong = name_of(meaning.wrong.front());
  if (!result.fault) return "the table was accepted, but " + wrong + " is wrong";
  const kernels::TableFault& fault = *result.fault;
  const auto named = std::ranges::find_if(meaning.wrong, [&](const Place& place) {
    return place.field == fault.field && place.index == fault.index && place.request == fault.request;
  });
  if (named == meaning.wrong.end() || !fault.reason.starts_with(name_of(*named) + " "))
    return fmt::format("{} is wrong, but the refusal names another place: {}", wrong, fault.reason);
  return result.entries.empty() && result.kv_lens.empty() ? "" : "a table came with the refusal";
}

std::string judge_conversion(const Table& table, const Meaning& meaning, const ConvertedTable& result) {
  if (result.fault) return "a valid table was refused: " + result.fault->reason;
  if (table.form == Form::dense) return "";
  std::size_t width = 0;
  for (const Numbers& row : meaning.pages) width = std::max(width, row.size());
  Numbers entries;
  for (const Numbers& row : meaning.pages) {
    entries.insert(entries.end(), row.begin(), row.end());
    entries.insert(entries.end(), width - row.size(), -1);
  }
  if (result.entries == entries && result.kv_lens == meaning.kv_lens &&
      result.width == static_cast<int>(width) && result.page_size == table.page_size)
    return "";
  return fmt::format("converted to [{}] of width {}, with kv_lens [{}] and page_size {}",
                     fmt::join(result.entries, ", "), result.width, fmt::join(result.kv_lens, ", "),
                     result.page_size);
}

bool is_table_of(const Call& call, const Table& table, const Meaning& meaning) {
  return meaning.wrong.empty() && table.page_size == call.placement.paging->page_size &&
         std::ranges::equal(call.requests, meaning.pages, {}, &Request::pages) &&
         std::ranges::equal(call.requests, meaning.kv_lens, {}, &Request::kv_len);
}

/// run_on_table() gets its arguments through this, because a subject's callbacks are plain function pointers.
struct Substitution {
  const AttnfuzzSubject* subject;
  ConvertedTable* table;
};
thread_local Substitution substitution;

AttnfuzzStatus run_on_table(void* state, const AttnfuzzCall* original, AttnfuzzReason* reason) {
  AttnfuzzCall call = *original;
  if (ConvertedTable& table = *substitution.table; !table.entries.empty()) {
    call.block_table.data = table.entries.data();
    call.block_table.shape[1] = call.block_table.strides[0] = table.width;
    call.seqused_k.data = table.kv_lens.data();
  }
  return substitution.subject->run(state, &call, reason);
}

/// Limits the heads to a few small ones, so that the time is spent on lengths and pages.
attention::Contract for_tables(attention::Contract contract, Form form) {
  contract.head_dims = {.listed = {8, 16, 24}};
  contract.max_heads = 2;
  contract.features = contract.features - Features{Feature::packed, Feature::v_head_size};
  if (form == Form::tokens) contract.page_sizes = {.listed = {1}};
  return contract;
}

class PageTable final : public Target {
 public:
  PageTable() {
    for (const AttnfuzzSubject* entry : entries_) {
      AttnfuzzSubject on_table = *entry;
      on_table.run = run_on_table;
      subjects_.emplace_back(on_table);
    }
  }

  std::vector<std::string> kinds() const override {
    std::vector<std::string> kinds;
    for (const char* form : names(Form{})) {
      for (const char* fate : {"judged", "accepted", "refused"})
        kinds.push_back(fmt::format("{}-{}", form, fate));
    }
    return kinds;
  }

  Execution run(std::string_view bytes) override {
    const Input input = decode(bytes);
    // A copy's arrays have no spare room, so AddressSanitizer sees a read just past one.
    ConvertedTable result = through_library(Table(input.table));
    const Outcome outcome =
        checked(input.fate == Fate::refused ? judge_refusal(input.meaning, result)
                                            : judge_conversion(input.table, input.meaning, result));
    if (outcome.failure || input.fate != Fate::judged) return {input.kind(), outcome};
    substitution = {entries_[input.subject], &result};
    Execution execution{input.kind(), subjects_[input.subject].run(attention::Case{{input.call}})};
    substitution = {};
    return execution;
  }

  Shown show(std::string_view bytes) const override {
    const Input input = decode(bytes);
    Shown shown{input.kind(), describe(input.table)};
    if (input.edited) shown.text += "\nchanged at " + name_of(*input.edited);
    if (input.fate != Fate::judged) return shown;
    shown.c = attention::Case{{input.call}};
    shown.subject = subjects_[input.subject].name();
    shown.text += "\non " + shown.subject;
    return shown;
  }

 private:
  /// If an edited table is still valid but no longer describes the call, it is accepted and no kernel runs.
  enum class Fate { judged, accepted, refused };

  struct Input {
    std::size_t subject = 0;
    Call call;
    Table table;
    std::optional<Place> edited;
    Meaning meaning;
    Fate fate = Fate::judged;

    std::size_t kind() const { return 3 * static_cast<std::size_t>(table.form) + static_cast<int>(fate); }
  };

  Input decode(std::string_view bytes) const {
    ByteChoices choices(bytes);
    Input input{choices.below(subjects_.size())};
    const Form form = choices.pick({Form::dense, Form::csr, Form::tokens});
    // The table's choices come first, so that they stay in place however many the call takes.
    constexpr std::size_t kTableBytes = 24;
    ByteChoices for_call(bytes.substr(std::min(bytes.size(), kTableBytes)));
    input.call =
        draw_call(for_call, for_tables(subjects_[input.subject].contract().as<attention::Contract>(), form),
                  Size::tiny);
    // Match the table that the kernel gets, so that the case alone reproduces a fault in reading it.
    Placement& placement = input.call.placement;
    placement.guard = Guard::after;
    if (form != Form::dense) placement.paging->spare_columns = placement.paging->table_pad = 0;

    const bool edit = choices.one_in(2);
    input.table = draw_table(choices, form, input.call);
    if (edit) input.edited = edit_table(choices, input.table);
    input.meaning = meaning_of(input.table);
    if (!is_table_of(input.call, input.table, input.meaning)) {
      if (!edit) throw std::logic_error("the model does not read back a table that it wrote");
      input.fate = input.meaning.wrong.empty() ? Fate::accepted : Fate::refused;
    }
    return input;
  }

  std::vector<const AttnfuzzSubject*> entries_ = linked_subjects("attention");
  std::deque<LinkedSubject> subjects_;
};

}  // namespace

std::unique_ptr<Target> page_table() { return std::make_unique<PageTable>(); }

}  // namespace attnfuzz::fuzz
