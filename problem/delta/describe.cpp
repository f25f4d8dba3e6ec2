// Puts a call of the delta rule into words.
#include <fmt/format.h>

#include "problem/delta/case.hpp"
#include "support/words.hpp"

namespace attnfuzz::delta {
namespace {

constexpr std::size_t kMostListed = 6;

class Words {
 public:
  void add(bool applies, std::string words) {
    if (applies) all_.push_back(std::move(words));
  }
  std::string text() const { return fmt::format("{}", fmt::join(all_, ", ")); }

 private:
  std::vector<std::string> all_;
};

void add_pool(const Call& call, const Pool& pool, Words& words) {
  words.add(true, "a pool of " + counted(pool.slots, "slot"));
  words.add(pool.pad > 0, fmt::format("slots {} elements apart", with_commas(call.slot_stride())));
  words.add(pool.has_initial_state, "has_initial_state");
  if (call.sequences.size() > kMostListed)
    return words.add(pool.drafts > 0, counted(pool.drafts, "draft slot"));
  std::vector<std::string> rows;
  std::vector<int> accepted;
  for (const Sequence& sequence : call.sequences) {
    const std::string row = fmt::format("{}", fmt::join(sequence.slots, " "));
    rows.push_back(pool.drafts > 0 ? "[" + row + "]" : row);
    accepted.push_back(sequence.accepted);
  }
  words.add(true, fmt::format("in {}", fmt::join(rows, " ")));
  words.add(pool.drafts > 0, fmt::format("accepted {}", fmt::join(accepted, " ")));
}

void add_values(const Values& values, const Rule& rule, Words& words) {
  const Values usual;
  words.add(values.keys == Keys::one_hot, "one-hot keys");
  words.add(values.keys == Keys::dense && values.likeness > 0,
            fmt::format("key likeness {}", values.likeness));
  words.add(values.decay != usual.decay, fmt::format("decay {}", values.decay));
  words.add(values.gates == Gates::spikes, "gates in spikes");
  words.add(values.betas != usual.betas, fmt::format("betas {}", name_of(values.betas)));
  words.add(values.gain != usual.gain, fmt::format("gain {}", values.gain));
  words.add(values.zero_rows, "some Q and K zero");
  words.add(values.short_rows && rule.l2norm, "short Q and K");
  words.add(values.filler != usual.filler, fmt::format("filler {}", name_of(values.filler)));
}

std::string describe_call(const Call& call) {
  const Model& model = call.model;
  std::vector<int> lengths(call.sequences.size());
  std::ranges::transform(call.sequences, lengths.begin(), &Sequence::len);
  Words words;
  words.add(true, describe_lengths(lengths) + (call.packed ? ", packed" : ""));
  words.add(true, describe(model.dtype, model.heads, model.rule));
  words.add(model.narrow_gate, "g in Q's type");
  words.add(model.wide_beta, "beta in fp32");
  words.add(call.initial_state && !call.pool, "initial state");
  words.add(call.final_state && !call.pool, "final state");
  if (call.pool) add_pool(call, *call.pool, words);
  const std::int64_t fresh = std::ranges::count(call.sequences, true, &Sequence::is_new);
  words.add(fresh > 0, counted(fresh, "new sequence"));
  words.add(model.narrow_state, "states in Q's type");
  words.add(model.v_first, "states [V, K]");
  add_values(call.values, model.rule, words);
  const auto strided = EnumSet<Tensor>::where([&](Tensor tensor) { return call.layout(tensor) != Layout{}; });
  words.add(!strided.empty(), "strided " + strided.text());
  words.add(call.guard == Guard::before, "guard before");
  words.add(call.launch == Launch::stream, "own stream");
  return words.text();
}

}  // namespace

std::string describe_lengths(const std::vector<int>& lengths) {
  const auto [shortest, longest] = std::ranges::minmax(lengths);
  const std::string sequences = counted(std::ssize(lengths), "sequence");
  if (shortest == longest) return sequences + " of " + counted(longest, "token");
  if (lengths.size() > kMostListed)
    return fmt::format("{} of {} to {}", sequences, with_commas(shortest), counted(longest, "token"));
  return fmt::format("{} of {} and {} tokens", sequences, fmt::join(lengths.begin(), lengths.end() - 1, ", "),
                     lengths.back());
}

std::string describe(Dtype dtype, const Heads& heads, const Rule& rule) {
  Words words;
  words.add(true, fmt::format("{} of {}{}", counted(heads.v, heads.group() > 1 ? "value head" : "head"),
                              heads.k_size,
                              heads.k_size == heads.v_size ? "" : fmt::format(" x {}", heads.v_size)));
  words.add(heads.group() > 1, counted(heads.qk, "key head"));
  words.add(true, std::string(name_of(dtype)));
  words.add(rule.channel_gate, "a gate per channel");
  words.add(rule.gate == Gate::softplus, "softplus gate");
  words.add(rule.gate == Gate::bounded, fmt::format("gate bounded by {}", rule.lower_bound));
  words.add(rule.l2norm, "L2 norm");
  words.add(rule.beta_sigmoid, "sigmoid beta");
  words.add(rule.negative_eigenvalues, "beta up to 2");
  words.add(rule.scale.has_value(), fmt::format("scale {}", rule.scale.value_or(0)));
  return words.text();
}

std::vector<std::string> describe(const Case& c) {
  std::vector<std::string> lines(c.calls.size());
  std::ranges::transform(c.calls, lines.begin(), describe_call);
  return lines;
}

}  // namespace attnfuzz::delta
