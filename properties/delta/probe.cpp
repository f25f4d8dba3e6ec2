// Finds what the contract of a delta-rule kernel leaves unstated, by trying small calls on it.
#include <fmt/format.h>

#include "harness/worker/spare_workers.hpp"
#include "properties/delta/edits.hpp"
#include "properties/delta/operation.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz::delta {
namespace {

const std::vector<int> kProbedSizes{64, 128, 16, 32, 40, 80, 96, 192, 256};
/// If the first call takes this long, the subject probably compiles, so spare workers try the others at once.
constexpr double kSlowSeconds = 0.25;

/// The plain call, with the states that the contract has.
Call stateful_call(const Contract& contract) {
  Call call = plain_call(contract);
  for (const Feature feature : {Feature::initial_state, Feature::final_state}) {
    if (contract.has(feature)) add_feature(call, feature, contract);
  }
  return call;
}

bool has_right_values(const Outcome& outcome) {
  return !outcome.failure || outcome.failed_with(Fault::changed_input);
}

class Prober {
 public:
  Prober(const Contract& stated, const Subject& subject, const WorkerSettings& settings, ProbingNotes& notes)
      : stated_(stated),
        found_(stated),
        worker_(subject, settings),
        spares_(subject, settings),
        notes_(notes) {}

  Contract run() {
    const Contract base = find_base();
    found_.features = base.features;
    found_.always = base.always;
    try_all(base);
    found_.features = consistent(found_.features);
    if (stated_.unstated.has(Probed::algorithm)) find_algorithm(base);
    found_.unstated = {};
    found_.unless_refused = found_.if_right = found_.guesses = {};
    return found_;
  }

 private:
  /// A call, and how the contract changes once it is known whether the subject takes it.
  struct Trial {
    std::string what;
    Call call;
    std::function<void(bool)> settle;
    bool must_be_right = false;
  };

  /// A function that attnfuzz calls without glue has no way to refuse but an exception.
  bool is_refusal(const Outcome& outcome) const {
    return outcome.failed_with(Fault::refusal) ||
           (outcome.failed_with(Fault::error) &&
            (worker_.subject().amendable || outcome.failure->detail.ends_with(kMayBeRefusal)));
  }

  /// Returns a contract with one type and size that the subject takes, and with its guesses settled.
  Contract find_base() {
    const Stopwatch watch;
    const bool any_type = stated_.unstated.has(Probed::dtypes);
    const bool any_size = stated_.unstated.has(Probed::head_dims);
    const Features packing = stated_.unless_refused & Features{Feature::packed};
    for (const int size : any_size ? kProbedSizes : std::vector{stated_.head_dims.nearest(64)}) {
      for (const Dtype dtype : {Dtype::bf16, Dtype::fp16, Dtype::fp32}) {
        Contract base = stated_;
        base.dtypes = {dtype};
        base.head_dims.listed = {size};
        if (!any_type && !stated_.dtypes.has(dtype)) continue;
        if (!settle_guesses(base)) {
          base.always = base.always | packing;
          if (packing.empty() || !settle_guesses(base)) continue;
        }
        demand_states(base);
        is_slow_ = watch.seconds() > kSlowSeconds;
        return base;
      }
    }
    throw Error(fmt::format("probing found no call that {} takes; state its contract. Its first refusal: {}",
                            worker_.subject().label, first_refusal_));
  }

  /// Some functions cannot do without a state.
  void demand_states(Contract& base) {
    for (const Feature feature :
         (stated_.unless_refused & Features{Feature::initial_state, Feature::final_state}).members()) {
      Call call = stateful_call(base);
      drop_feature(call, feature);
      if (is_refusal(worker_.run(Case{{call}}))) base.always.set(feature);
    }
  }

  /// Keeps the first guess that gives a right answer or, if none does, the first that comes closest. A fault
  /// in reading the initial state must not decide it, so each guess is also tried without one.
  bool settle_guesses(Contract& base) {
    using enum Feature;
    std::optional<std::pair<int, Contract>> best;
    for (const bool has_start : {true, false}) {
      for (const Features guess : {Features{}, {v_first}, {channel_gate}, {channel_gate, v_first}}) {
        if (!stated_.guesses.has_all(guess) || (best && best->first == 0)) continue;
        Contract trial = base;
        trial.features = trial.features | guess;
        trial.always = trial.always | guess;
        Call call = stateful_call(trial);
        if (!has_start && (call.pool || base.always.has(initial_state))) {
          call.sequences.front().is_new = true;
        } else if (!has_start) {
          drop_feature(call, initial_state);
        }
        const Outcome outcome = worker_.run(Case{{call}});
        if (is_refusal(outcome) && first_refusal_.empty()) first_refusal_ = outcome.failure->detail;
        const int rank = has_right_values(outcome) || stated_.guesses.empty() ? 0
                         : outcome.failed_with(Fault::wrong_state)            ? 1
                         : is_numerical(outcome.failure->fault)               ? 2
                                                                              : 3;
        if (!is_refusal(outcome) && (!best || rank < best->first)) best = {rank, trial};
      }
    }
    if (best) base = best->second;
    return best.has_value();
  }

  std::vector<Trial> trials_from(const Contract& base) {
    std::vector<Trial> trials;
    Contract wide = base;
    wide.features = wide.features | stated_.unless_refused | stated_.if_right;
    wide.head_dims = stated_.unstated.has(Probed::head_dims) ? Sizes{.listed = {64, 128}} : stated_.head_dims;
    for (const Feature feature : (stated_.unless_refused | stated_.if_right).members()) {
      Call call = plain_call(base);
      add_feature(call, feature, wide);
      trials.push_back({std::string(name_of(feature)), call,
                        [this, feature](bool takes) { found_.features.set(feature, takes); },
                        stated_.if_right.has(feature)});
    }
    for (const Dtype dtype :
         stated_.unstated.has(Probed::dtypes) ? kWideDtypes.members() : std::vector<Dtype>{}) {
      Call call = stateful_call(base);
      call.model.dtype = dtype;
      trials.push_back({std::string(name_of(dtype)), call,
                        [this, dtype](bool takes) { found_.dtypes.set(dtype, takes); }});
    }
    for (const int size : stated_.unstated.has(Probed::head_dims) ? kProbedSizes : std::vector<int>{}) {
      Call call = stateful_call(base);
      call.model.heads.k_size = call.model.heads.v_size = size;
      trials.push_back({fmt::format("head size {}", size), call, [this, size](bool takes) {
                          std::vector<int>& listed = found_.head_dims.listed;
                          if (takes) listed.insert(std::ranges::lower_bound(listed, size), size);
                        }});
    }
    return trials;
  }

  void try_all(const Contract& base) {
    const std::vector<Trial> trials = trials_from(base);
    std::vector<attnfuzz::Case> cases;
    cases.reserve(trials.size());
    for (const Trial& trial : trials) cases.emplace_back(Case{{trial.call}});
    const std::vector<bool> passed =
        is_slow_ && spares_.size() > 0 ? spares_.passes(cases, 0, 1) : std::vector(cases.size(), false);
    for (std::size_t n = 0; n < trials.size(); ++n) {
      const Outcome outcome = passed[n] ? Outcome{} : worker_.run(cases[n]);
      const bool takes = trials[n].must_be_right ? has_right_values(outcome) : !is_refusal(outcome);
      trials[n].settle(takes);
      if (takes && outcome.failure) notes_.failed.push_back(cases[n]);
      if (!takes && !outcome.failed_with(Fault::refusal)) {
        const std::string& detail = outcome.failure->detail;
        notes_.remarks.push_back(
            fmt::format("{} is left out, because the subject failed on it when probed: {}", trials[n].what,
                        detail.substr(0, detail.find('\n'))));
      }
    }
    if (found_.dtypes.empty()) found_.dtypes = base.dtypes;
    if (stated_.unstated.has(Probed::head_dims) && found_.head_dims.listed.empty())
      found_.head_dims = base.head_dims;
  }

  void find_algorithm(const Contract& base) {
    const std::string& label = worker_.subject().label;
    const std::string name = label.substr(label.find_last_of(":/") + 1);
    const bool says_chunked = name.find("chunk") != std::string::npos;
    if (says_chunked != (name.find("recurrent") != std::string::npos)) {
      found_.rounding.algorithm = says_chunked ? Algorithm::chunked : Algorithm::recurrent;
      found_.algorithm_source = "as its name says";
      return;
    }
    // A kernel may be recurrent for short sequences only.
    Subject as_recurrent = worker_.subject();
    auto& strict = as_recurrent.contract.as<Contract>();
    strict.rounding.algorithm = Algorithm::recurrent;
    strict.unstated.set(Probed::algorithm, false);
    Call call = stateful_call(base);
    set_lengths(call, {std::min(300, longest_allowed(call, base))}, base);
    const Outcome outcome = Worker(as_recurrent, worker_.settings()).run(Case{{call}});
    const bool is_refused = is_refusal(outcome);
    found_.rounding.algorithm = outcome.failure && !is_refused ? Algorithm::chunked : Algorithm::recurrent;
    found_.algorithm_source = is_refused        ? "since it refuses a long sequence"
                              : outcome.failure ? "since it did not pass probing as a recurrent one"
                                                : "as probing found";
  }

  const Contract& stated_;
  Contract found_;
  Worker worker_;
  SpareWorkers spares_;
  ProbingNotes& notes_;
  std::string first_refusal_;
  bool is_slow_ = false;
};

}  // namespace

Contract probed(const Contract& stated, const Subject& subject, const WorkerSettings& settings,
                ProbingNotes& notes) {
  return Prober(stated, subject, settings, notes).run();
}

}  // namespace attnfuzz::delta
