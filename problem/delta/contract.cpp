#include "problem/delta/contract.hpp"

#include <fmt/format.h>

#include "support/members.hpp"

namespace attnfuzz::delta {
namespace {

Features expected_with(Features features) {
  return kExpected | (features.has(Feature::state_pool) ? kExpectedOfPools : Features{});
}

void check_features(const Field& root, const Contract& contract, Features claimed, Features without) {
  if (const Features odd = contract.always - kDemandable; !odd.empty())
    root.at("always").refuse(fmt::format("cannot have {}; it can have {}", odd.text(), kDemandable.text()));
  if (contract.always.has_all({Feature::softplus_gate, Feature::bounded_gate}))
    root.at("always").refuse("has both softplus_gate and bounded_gate, and a call has only one gate");
  if (const Features both = claimed & without; !both.empty())
    root.at("without").refuse(R"(contradicts "features" or "always" on )" + both.text());
  if (const Features idle = claimed - contract.features; !idle.empty()) {
    root.refuse(fmt::format(
        "{} cannot be claimed alone: the features of a pool need state_pool, which needs initial_state and "
        "final_state, and empty_requests needs packed and several_requests",
        idle.text()));
  }
  for (const Features set : contract.apart) {
    if (!kModelFeatures.has_all(set) || contract.always.has_all(set))
      root.at("apart").refuse("must list sets that \"always\" does not demand, of these features: " +
                              kModelFeatures.text());
  }
  if (!kDeltaFeatures.has_all(contract.unless_refused | contract.if_right))
    root.refuse(R"("probe" and "if_right" can list only features of the delta rule)");
  if (!Features{Feature::channel_gate, Feature::v_first}.has_all(contract.guesses))
    root.at("guess").refuse("can only have channel_gate and v_first");
}

void check_rounding(const Field& root, const Rounding& rounding) {
  const auto is_odd = [](int size) { return size < 1 || size > kLargestChunk; };
  if (rounding.chunk_sizes.empty() || rounding.chunk_sizes.size() > 8 ||
      std::ranges::any_of(rounding.chunk_sizes, is_odd))
    root.at("chunk_sizes").refuse(fmt::format("must list 1 to 8 sizes from 1 to {}", kLargestChunk));
}

Violation size_violation(const Contract& contract, const Call& call) {
  const Heads& heads = call.model.heads;
  if (!contract.dtypes.has(call.model.dtype))
    return fmt::format("\"dtypes\" lacks {}", name_of(call.model.dtype));
  for (const int size : {heads.k_size, heads.v_size}) {
    if (!contract.head_dims.has(size)) return fmt::format("\"head_dims\" lacks {}", size);
  }
  for (const auto& [key, limit, value] :
       {std::tuple{"max_batch", contract.max_batch, static_cast<int>(call.sequences.size())},
        {"max_len", contract.max_len, call.longest()},
        {"max_heads", contract.max_heads, heads.v}}) {
    if (value > limit) return fmt::format("\"{}\" is {}, and the case has {}", key, limit, value);
  }
  return std::nullopt;
}

Violation memory_violation(const Contract& contract, const Call& call) {
  for (const Tensor tensor : every<Tensor>()) {
    const Geometry geometry = geometry_of(call, tensor);
    // The default layout is allowed for every claimed size, and a tensor without columns has no rows to
    // align.
    if (call.layout(tensor) == Layout{} || geometry.axes.back() != Axis::column) continue;
    if (Violation found =
            stride_violation(contract, name_of(tensor), geometry, bytes_of(call.dtype_of(tensor))))
      return found;
  }
  if (call.pool && call.pool->pad * bytes_of(call.model.state_dtype()) % contract.alignment != 0)
    return fmt::format("\"alignment\" is {} bytes, and the pool's pad is not aligned to that",
                       contract.alignment);
  const auto uses_null = [&](const Sequence& one) { return std::ranges::count(one.slots, 0) > 0; };
  if (contract.null_slot == 0 && std::ranges::any_of(call.sequences, uses_null))
    return "\"null_slot\" is 0, and a sequence uses that slot";
  return std::nullopt;
}

}  // namespace

std::vector<std::string> assumptions_of(const Rounding& rounding, std::string_view source) {
  std::vector lines{fmt::format("the kernel is {}, {}", name_of(rounding.algorithm), source)};
  if (rounding.algorithm == Algorithm::chunked)
    lines.front() += fmt::format(", with chunks of {} tokens", fmt::join(rounding.chunk_sizes, " or "));
  if (rounding.narrow_norm) lines.emplace_back("it normalises Q and K in their own type");
  return lines;
}

std::vector<std::string> never_checked(bool has_l2norm) {
  std::vector<std::string> lines{"gradients: attnfuzz does not check those of the delta rule"};
  if (has_l2norm)
    lines.emplace_back(
        "where the L2 norm puts its epsilon, since libraries differ. A larger epsilon than 1e-6 shows only "
        "on short Q and K");
  return lines;
}

Features consistent(Features features) {
  using enum Feature;
  if (!features.has_all({initial_state, final_state, state_pool})) features = features - kPoolFeatures;
  if (!features.has_all({packed, several_requests})) features.set(empty_requests, false);
  return features;
}

void members(Members& m, Contract& contract) {
  const auto is_known = [&](Probed part) { return !contract.unstated.has(part); };
  Features claimed = contract.features - expected_with(contract.features);
  Features without = expected_with(contract.features) - contract.features;
  m.required("features", claimed);
  m("without", without);
  m("always", contract.always);
  m("apart", contract.apart);
  m.stated("dtypes", contract.dtypes, is_known(Probed::dtypes));
  sizes_member(m, "head_dims", contract.head_dims, kLargestSize, is_known(Probed::head_dims));
  m.stated("algorithm", contract.rounding.algorithm, is_known(Probed::algorithm));
  m("chunk_sizes", contract.rounding.chunk_sizes, Rounding{}.chunk_sizes);
  m("narrow_norm", contract.rounding.narrow_norm);
  m.number("max_batch", contract.max_batch, kMostSequences, 1, kMostSequences);
  m.number("max_len", contract.max_len, kMostTokens, 1, kMostTokens);
  m.number("max_heads", contract.max_heads, kMostHeads, 1, kMostHeads);
  m.number("null_slot", contract.null_slot, kNoSlot, kNoSlot, 0);
  m.number("cases_per_configuration", contract.cases_per_configuration, 1, 1, 1 << 20);
  memory_members(m, contract);
  // Even empty lists are written, so that a saved contract replaces those of the signature that it amends.
  m.stated("probe", contract.unless_refused);
  m.stated("if_right", contract.if_right);
  m.stated("guess", contract.guesses);
  if (m.source() == nullptr) return;

  const Field& root = *m.source();
  if (contract.dtypes.empty() || !kWideDtypes.has_all(contract.dtypes))
    root.at("dtypes").refuse("must list some of " + kWideDtypes.text());
  check_rounding(root, contract.rounding);
  claimed = claimed | contract.always | Features{Feature::delta};
  contract.features = consistent((expected_with(claimed) | claimed) - without);
  check_features(root, contract, claimed, without);
  // What the contract states is not probed, even if the contract that it amends asked for that.
  for (Features* open : {&contract.unless_refused, &contract.if_right, &contract.guesses})
    *open = *open - claimed - without;
  contract.unstated.set(Probed::dtypes, !root.find("dtypes"));
  contract.unstated.set(Probed::head_dims, !root.find("head_dims"));
  contract.unstated.set(Probed::algorithm, !root.find("algorithm"));
  contract.unstated.set(Probed::features,
                        !(contract.unless_refused | contract.if_right | contract.guesses).empty());
}

Violation violation(const Contract& contract, const Case& c) {
  for (const Call& call : c.calls) {
    const Features used = features_used(call);
    if (Violation found =
            feature_violation(contract, expected_with(contract.features), used, used - contract.features))
      return found;
    for (const Features set : contract.apart) {
      if (used.has_all(set)) return "\"apart\" has " + set.text();
    }
    if (Violation found = size_violation(contract, call)) return found;
    if (Violation found = memory_violation(contract, call)) return found;
  }
  return std::nullopt;
}

Exclusions exclusions_of(const Contract& stated, const Contract& found) {
  const std::string source = found.algorithm_source.empty() ? "as its contract says" : found.algorithm_source;
  Exclusions excluded{.assumed = assumptions_of(found.rounding, source),
                      .never_checked = never_checked(found.has(Feature::l2norm))};
  if (stated.guesses.has(Feature::channel_gate))
    excluded.assumed.push_back(fmt::format("it has a gate for each {}, as probing found",
                                           found.has(Feature::channel_gate) ? "channel" : "head"));
  if (stated.guesses.has(Feature::v_first))
    excluded.assumed.push_back(fmt::format("it stores a state as {}, as probing found",
                                           found.has(Feature::v_first) ? "[V, K]" : "[K, V]"));
  exclude_types_and_sizes(stated, found, excluded);
  excluded.add_limit("max_batch", found.max_batch, kMostSequences);
  excluded.add_limit("max_len", found.max_len, kMostTokens);
  excluded.add_limit("max_heads", found.max_heads, kMostHeads);
  const Features missing = kDeltaFeatures - expected_with(found.features) - found.features;
  excluded.refused.features = missing & stated.unless_refused;
  excluded.unclaimed.features = missing - stated.unless_refused;
  for (const Features set : found.apart) excluded.limits.push_back("never together: " + set.text());
  excluded.add_basic_limits(found, expected_with(found.features));
  return excluded;
}

}  // namespace attnfuzz::delta
