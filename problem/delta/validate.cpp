// Refuses a case of the delta rule that is impossible or too large.
#include <fmt/format.h>

#include <unordered_set>

#include "problem/delta/case.hpp"
#include "support/error.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::delta {
namespace {

void check_number(const std::string& field, float value, float low, float high) {
  if (!(value >= low && value <= high)) refuse(field, fmt::format("must be from {} to {}", low, high));
}

void check_model(const Model& model, const std::string& path) {
  if (!kWideDtypes.has(model.dtype)) refuse(path + ".dtype", "must be one of " + kWideDtypes.text());
  check_range(path, ".heads.qk", model.heads.qk, 1, kMostHeads);
  check_range(path, ".heads.v", model.heads.v, 1, kMostHeads);
  if (model.heads.v % model.heads.qk != 0) refuse(path + ".heads.v", "must be a multiple of heads.qk");
  check_range(path, ".heads.k_size", model.heads.k_size, 1, kLargestSize);
  check_range(path, ".heads.v_size", model.heads.v_size, 1, kLargestSize);
  check_number(path + ".lower_bound", model.rule.lower_bound, -100, -0x1p-10F);
  if (model.rule.gate != Gate::bounded && model.rule.lower_bound != kUsualLowerBound)
    refuse(path + ".lower_bound", R"(has no meaning unless "gate" is "bounded")");
  if (model.rule.scale) check_number(path + ".scale", *model.rule.scale, 0x1p-10F, 16);
}

void check_values(const Call& call, const std::string& path) {
  const Values& values = call.values;
  check_number(path + ".values.likeness", values.likeness, 0, 1);
  check_number(path + ".values.decay", values.decay, call.model.rule.gate == Gate::log ? -1 : 0, 100);
  check_number(path + ".values.gain", values.gain, 0x1p-10F, 0x1p10F);
}

void check_slots(const Call& call, const Pool& pool, const std::string& path) {
  check_range(path, ".pool.drafts", pool.drafts, 0, kMostDrafts);
  check_range(path, ".pool.pad", pool.pad, 0, kMostElements);
  check_range(path, ".pool.slots", pool.slots, 1, kLargestPool / call.slot_stride());
  if (!call.initial_state || !call.final_state) refuse(path + ".pool", "needs initial_state and final_state");
  std::unordered_set<int> taken;
  for (const Sequence& sequence : call.sequences) {
    const auto field = [&] {
      return fmt::format("{}.sequences[{}]", path, &sequence - call.sequences.data());
    };
    if (std::ssize(sequence.slots) != pool.width())
      refuse(field() + ".slots", fmt::format("must list {}", pool.width()));
    if (sequence.accepted < 1 || sequence.accepted > pool.width())
      check_range(field(), ".accepted", sequence.accepted, 1, pool.width());
    if (pool.drafts > 0 && sequence.len > pool.drafts)
      check_range(field(), ".len", sequence.len, 0, pool.drafts);
    if (sequence.is_new && sequence.len == 0 && pool.has_initial_state)
      refuse(field() + ".new", "needs a token, because a kernel may or may not clear the slot without one");
    for (const int slot : sequence.slots) {
      if (slot == kNoSlot) continue;
      if (slot < 0 || slot >= pool.slots) check_range(field(), ".slots", slot, kNoSlot, pool.slots - 1);
      if (sequence.is_padding())
        refuse(field() + ".slots", "must all be -1 if the sequence starts from none");
      if (!taken.insert(slot).second) refuse(field() + ".slots", fmt::format("repeats slot {}", slot));
    }
  }
}

void check_sequences(const Call& call, const std::string& path) {
  check_count(path + ".sequences", call.sequences.size(), kMostSequences, "sequences");
  std::unordered_set<int> ids;
  for (const Sequence& sequence : call.sequences) {
    const auto field = [&] {
      return fmt::format("{}.sequences[{}]", path, &sequence - call.sequences.data());
    };
    if (sequence.len < 0 || sequence.len > kMostTokens)
      check_range(field(), ".len", sequence.len, 0, kMostTokens);
    if (sequence.start < 0) refuse(field() + ".start", "must not be negative");
    if (!ids.insert(sequence.id).second)
      refuse(field() + ".id", "is that of an earlier sequence of the call");
    if (!call.packed && sequence.len != call.sequences.front().len)
      refuse(field() + ".len", "must be that of the first sequence, unless the call is packed");
    if (!call.pool && (!sequence.slots.empty() || sequence.accepted != 1))
      refuse(field(), "has slots or an accepted count, but the call has no pool");
    if (sequence.is_new && !call.initial_state)
      refuse(field() + ".new", "has no meaning without initial_state");
  }
  if (call.tokens() < 1 || call.tokens() > kMostTokens)
    refuse(path + ".sequences", fmt::format("must have from 1 to {} tokens in all", kMostTokens));
}

void check_sizes(const Call& call, const std::string& path) {
  const std::int64_t states = std::ssize(call.sequences) * (call.pool ? call.pool->width() : 1);
  if (saturating_product({states, call.model.state_size()}) > kMostElements)
    refuse(path + ".sequences", "have states of more than 2^28 elements in all");
  for (const Tensor tensor : every<Tensor>()) {
    const std::string field = fmt::format("{}.placement.{}", path, name_of(tensor));
    validate(call.layout(tensor), axes_of(call.model, tensor), kMostElements, field);
    if (geometry_of(call, tensor).span > kMostElements) refuse(field, "spans more than 2^28 elements");
  }
}

}  // namespace

void validate(const Case& c) {
  if (c.calls.empty()) refuse("delta", "must have at least one call");
  check_count("delta", c.calls.size(), kMostCalls, "calls");
  for (const Call& call : c.calls) {
    const std::string path = fmt::format("delta[{}]", &call - c.calls.data());
    check_model(call.model, path);
    check_values(call, path);
    check_sequences(call, path);
    if (call.pool) check_slots(call, *call.pool, path);
    check_sizes(call, path);
    if (call.launch == Launch::graph) refuse(path + ".placement.launch", "must be default_stream or stream");
  }
}

}  // namespace attnfuzz::delta
