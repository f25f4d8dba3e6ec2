// Completes a backward contract: first by probing the forward pass, and then by leaving out what the backward
// pass refuses.
#include "properties/backward/operation.hpp"
#include "support/error.hpp"

namespace attnfuzz::backward {
namespace {

class BackwardProber {
 public:
  BackwardProber(const Contract& stated, const Subject& subject, const WorkerSettings& settings,
                 ProbingNotes& notes)
      : stated_(stated), found_(subject.contract.as<Contract>()), worker_(subject, settings), notes_(notes) {}

  Contract run() {
    find_plain_call();
    if (is_open(Probed::head_dims)) {
      const Contract all = found_;
      std::erase_if(found_.head_dims.listed,
                    [&](int size) { return refusal_of(plain_case(all, size)).has_value(); });
    }
    if (is_open(Probed::dtypes)) {
      for (const Dtype dtype : found_.dtypes.members()) {
        Contract one = found_;
        one.dtypes = {dtype};
        if (refusal_of(directed_case(one, Feature::backward))) found_.dtypes.set(dtype, false);
      }
    }
    if (is_open(Probed::features)) {
      const Features optional = found_.features - attention::kExpectedFeatures - found_.always -
                                Features{Feature::backward, Feature::packed};
      for (const Feature feature : optional.members()) {
        if (found_.has(feature) && refusal_of(directed_case(found_, feature))) drop(feature);
      }
    }
    if (is_open(Probed::backward)) probe_gradients();
    found_.unstated = {};
    return found_;
  }

 private:
  bool is_open(Probed part) const { return stated_.unstated.has(part); }

  static Pass plain_case(Contract contract, int head_size) {
    contract.head_dims.listed = {head_size};
    return directed_case(contract, Feature::backward);
  }

  void drop(Feature feature) {
    found_.features.set(feature, false);
    found_.features = attention::consistent(found_.features);
  }

  /// Any other failure is kept for the run to report.
  std::optional<std::string> refusal_of(const Pass& c) {
    const Outcome outcome = worker_.run(Case{{c}});
    if (outcome.failed_with(Fault::refusal)) return outcome.failure->detail;
    if (outcome.failure) notes_.failed.emplace_back(Case{{c}});
    return std::nullopt;
  }

  void find_plain_call() {
    const std::optional<std::string> refusal = refusal_of(directed_case(found_, Feature::backward));
    if (!refusal) return;
    // Some kernels have a backward pass only for the causal mask, for even lengths or for whole tiles.
    const Contract whole = found_;
    const bool may_narrow = is_open(Probed::features) || is_open(Probed::backward);
    for (const auto& [is_causal, tile] : {std::pair{true, 1}, {false, 2}, {false, 128}, {true, 128}}) {
      if (!may_narrow || (is_causal && !whole.has(Feature::causal))) continue;
      found_ = whole;
      if (is_causal) found_.always.set(Feature::causal);
      found_.q_len_multiple = std::max(found_.q_len_multiple, tile);
      found_.kv_len_multiple = std::max(found_.kv_len_multiple, tile);
      if (!refusal_of(directed_case(found_, Feature::backward))) return;
    }
    throw Error("its gradients cannot be checked, even in the simplest call. " + *refusal);
  }

  void probe_gradients() {
    using enum Feature;
    const auto claim = [&](Feature feature, bool only_if_right) {
      Contract trial = found_;
      trial.features.set(feature);
      const Pass c = directed_case(trial, feature);
      if (!features_used(c).has(feature) || violation(trial, c)) return;
      if (only_if_right ? !worker_.run(Case{{c}}).failure : !refusal_of(c)) found_ = trial;
    };
    // Autograd can hand a backward pass any dO. A kernel that is called directly may assume its layouts, and
    // many libraries return a log-sum-exp whose gradient they drop without a word.
    claim(strided_dout, !found_.with_forward);
    claim(broadcast_dout, !found_.with_forward);
    if (!found_.with_forward) claim(strided_gradients, true);
    if (found_.has(lse)) claim(dlse, true);
    if (found_.has(additive_mask)) claim(dmask, !found_.with_forward);
    // Nothing but a parameter of that name says that a function promises the same bits.
    const Subject& subject = worker_.subject();
    if (subject.amendable && std::ranges::count(subject.untested.parameters, "deterministic") > 0)
      claim(deterministic, false);
  }

  const Contract& stated_;
  Contract found_;
  Worker worker_;
  ProbingNotes& notes_;
};

}  // namespace

Contract probed(const Contract& stated, const Subject& subject, const WorkerSettings& settings,
                ProbingNotes& notes) {
  Subject settled = subject;
  if (const attention::Contract forward = forward_of(stated); !forward.unstated.empty()) {
    if (!stated.with_forward)
      throw Error(
          "a backward kernel without a forward pass cannot be probed, so its contract must state its " +
          forward.unstated.text());
    Subject forward_only = subject;
    forward_only.contract = forward;
    set_forward(settled.contract.as<Contract>(), attention::probed(forward, forward_only, settings, notes));
    for (attnfuzz::Case& failed : notes.failed) failed = Case{{{failed.as<attention::Case>().calls.front()}}};
  }
  return BackwardProber(stated, settled, settings, notes).run();
}

}  // namespace attnfuzz::backward
