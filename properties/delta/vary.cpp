// Variants of a failing case of the delta rule, which find its boundary and tell its possible causes apart.
#include <fmt/format.h>

#include "properties/delta/edits.hpp"
#include "properties/delta/operation.hpp"

namespace attnfuzz::delta {
namespace {

using Numbers = std::vector<std::int64_t>;

/// The neighbours of `value`, a far larger number, and the powers of two between.
Numbers ladder(std::int64_t value, std::int64_t far) {
  Numbers numbers{value - 1, std::max(far, 2 * value) + 1, value + 1};
  for (std::int64_t power = 2; power <= far; power *= 2) {
    if (power > value) numbers.push_back(power);
  }
  return numbers;
}

/// Sequences that are as long as the longest change together with it.
void set_longest(Call& call, int length) {
  const int longest = call.longest();
  for (Sequence& sequence : call.sequences)
    sequence.len = sequence.len == longest ? length : std::min(sequence.len, length);
}

void set_value_heads(Call& call, int count) {
  Heads& heads = call.model.heads;
  heads.qk = std::max(count / heads.group(), 1);
  heads.v = count;
}

/// With two accepted tokens, a sequence's first slot is also the one before the right one. With three of
/// four, each mistake in rolling back reads a slot of its own.
void accept_three(Call& call) {
  call.pool->drafts = std::max(call.pool->drafts, 4);
  renumber_slots(call);
  for (Sequence& sequence : call.sequences) sequence.accepted = 3;
}

}  // namespace

std::vector<Dimension> dimensions_of(const Case& c, int index, const Contract& contract) {
  using enum Dimension::Kind;
  const Call& call = c.calls.at(index);
  const Heads heads = call.model.heads;
  std::vector<Dimension> all;
  const auto add = [&](const char* name, Dimension::Kind kind, std::int64_t value, Numbers others,
                       const char* one, const char* many,
                       const std::function<void(Call&, int)>& set) -> Dimension& {
    const auto at = [c, index, set](std::int64_t wanted) -> attnfuzz::Case {
      Case changed = c;
      set(changed.calls[index], static_cast<int>(wanted));
      return changed;
    };
    const auto phrase = [one, many](const std::string& values, bool is_one) {
      return fmt::format(fmt::runtime(is_one ? one : many), values);
    };
    Dimension& added = all.emplace_back(Dimension{name, kind, value, std::move(others), at, phrase});
    added.nearest = [](std::int64_t wanted) { return std::max<std::int64_t>(wanted, 1); };
    return added;
  };
  add("seq_len", length, call.longest(), ladder(call.longest(), 256), "{} token", "{} tokens", set_longest);
  const auto batch = std::ssize(call.sequences);
  add("batch", count, batch, ladder(batch, 8), "{} sequence", "{} sequences", set_count);
  add("heads", count, heads.v, ladder(heads.v, 8), "{} value head", "{} value heads", set_value_heads)
      .nearest = [group = heads.group()](std::int64_t wanted) {
    return std::max<std::int64_t>(wanted / group, 1) * group;
  };
  const auto set_size = [](Call& own, int size) {
    Heads& sizes = own.model.heads;
    if (sizes.v_size == sizes.k_size) sizes.v_size = size;
    sizes.k_size = size;
  };
  add("head_dim", choice, heads.k_size, {64, 128, 32, 16, 96, 48}, "a key size of {}", "a key size of {}",
      set_size)
      .nearest = [sizes = contract.head_dims](std::int64_t wanted) {
    return sizes.nearest(static_cast<int>(wanted));
  };
  Numbers dtypes;
  for (const Dtype dtype : contract.dtypes.members()) dtypes.push_back(static_cast<int>(dtype));
  Dimension& dtype = add("dtype", choice, static_cast<int>(call.model.dtype), dtypes, "{}", "{}",
                         [](Call& own, int value) { own.model.dtype = static_cast<Dtype>(value); });
  dtype.label = [](std::int64_t value) { return std::string(name_of(static_cast<Dtype>(value))); };
  dtype.nearest = std::identity();
  if (call.pool) {
    const std::int64_t slot = sizes_of(c).at(index).quantities.at(Quantity::page_id);
    const std::int64_t larger = std::min<std::int64_t>(2 * slot + 64, INT32_MAX - 1);
    add("slot", count, slot, {slot - 1, slot / 2, larger}, "slot {}", "slot {}", move_slots);
  }
  return all;
}

std::vector<attnfuzz::Case> revealing_values(const Case& c, int /*call*/) {
  std::vector<attnfuzz::Case> all;
  for (const Keys keys : every<Keys>()) {
    Case changed = c;
    for (Call& call : changed.calls) call.values.keys = keys;
    all.emplace_back(std::move(changed));
  }
  return all;
}

void reseed(Case& c, int step) {
  for (Call& call : c.calls) call.values.seed += step;
}

std::vector<FurtherCase> further_cases(const Case& c, int index, const Contract& contract,
                                       const CanRun& can_run) {
  std::vector<FurtherCase> cases;
  for (const int tokens : {3, 70, 135}) {
    Case larger = c;
    Call& call = larger.calls.at(index);
    call.values = {.seed = call.values.seed + tokens,
                   .keys = tokens == 70 ? Keys::one_hot : Keys::dense,
                   .decay = tokens == 3 ? 0.5F : 0.03125F,
                   .short_rows = tokens == 70 && call.values.short_rows};
    if (tokens == 3 && call.pool && call.pool->drafts > 1) accept_three(call);
    set_longest(call, std::min(call.longest() + tokens, longest_allowed(call, contract)));
    if (can_run(larger)) cases.push_back({Purpose::alike, std::move(larger)});
  }
  return cases;
}

}  // namespace attnfuzz::delta
