#include "properties/attention/probe/conventions.hpp"

#include <fmt/format.h>

#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/directed.hpp"
#include "support/error.hpp"

namespace attnfuzz::attention {
namespace {

using Cache = std::optional<CacheLayout>;

/// Returns the contract under each order of axes that it leaves open, with its own order first.
std::vector<Contract> orders_of_axes(const Contract& stated) {
  std::vector<Form> forms{stated.form};
  for (const Form form : {Form::bhsd, Form::bshd}) {
    if (stated.guesses.has(Guess::form) && form != stated.form) forms.push_back(form);
  }
  std::vector<Cache> caches{std::nullopt};
  if (stated.guesses.has(Guess::cache))
    caches.insert(caches.end(), {CacheLayout::phsd, CacheLayout::vllm_v0});
  std::vector<Contract> orders;
  for (const Form form : forms) {
    for (const Cache cache : caches) {
      Contract& order = orders.emplace_back(stated);
      order.form = form;
      if (form != Form::thd && stated.form == Form::thd) order.lengths.set(LengthRule::same_q);
      if (!cache) continue;
      order.cache_layouts = {*cache};
      order.always.set(Feature::cache_layout);
      order.features = order.features | Features{Feature::cache_layout, Feature::paged};
    }
  }
  return orders;
}

/// Returns the calls that most kernels take, with the likeliest first. Their scores are all equal, so a fault
/// in the scores does not hide the convention.
std::vector<Case> easy_cases(Contract trial, bool causal) {
  const auto choices = [&](Probed part, const Sizes& stated, std::vector<int> usual) {
    return trial.unstated.has(part) ? usual : std::vector{stated.nearest(usual.front())};
  };
  const bool is_paged = trial.not_probed.has(Feature::packed) || trial.always.has(Feature::cache_layout);
  const std::vector<int> sizes = choices(Probed::head_dims, trial.head_dims, {64, 128, 32});
  const std::vector<int> pages =
      is_paged ? choices(Probed::page_sizes, trial.page_sizes, {16, 64, 256}) : std::vector{16};
  const std::vector<Dtype> dtypes =
      trial.unstated.has(Probed::dtypes) ? kWideDtypes.members() : trial.dtypes.members();
  trial.features.set(is_paged ? Feature::paged : Feature::packed);
  trial.features.set(Feature::causal);
  trial.always.set(Feature::causal, causal);
  std::vector<Case> cases;
  for (const auto& [rows, keys] : {std::pair{128, 128}, {37, 37}, {256, 256}, {1, 37}, {1, 256}}) {
    for (const int page : pages) {
      for (const int size : sizes) {
        for (const Dtype dtype : dtypes) {
          trial.dtypes = {dtype};
          trial.head_dims.listed = {size};
          trial.page_sizes.listed = {page};
          Call call = call_with_lengths(trial, rows, keys);
          call.values.scores = ScorePattern::flat;
          cases.push_back({{call}});
        }
      }
    }
  }
  return cases;
}

class ConventionSearch {
 public:
  ConventionSearch(const Subject& subject, const WorkerSettings& settings)
      : subject_(subject), settings_(settings), stated_(subject.contract.as<Contract>()) {}

  Contract run(std::vector<std::string>& found) {
    const std::vector<Contract> orders = orders_of_axes(stated_);
    for (Contract order : orders) {
      const std::optional<bool> causal = mask_that_is_right(order);
      if (!causal) continue;
      if (stated_.guesses.has(Guess::form))
        found.push_back(fmt::format("the layout is {}", name_of(order.form)));
      if (stated_.guesses.has(Guess::cache))
        found.push_back("the cache is " +
                        (order.cache_layouts.empty() ? "PSHD" : order.cache_layouts.text()));
      return with_mask(std::move(order), *causal, found);
    }
    // Names that tell the diagonal also suggest a form.
    const bool has_likely_order =
        (stated_.guesses & EnumSet{Guess::cache, Guess::causal, Guess::diagonal}).empty();
    if (orders.size() == 1 || has_likely_order) return with_mask(stated_, false, found);
    if (!was_taken_)
      throw Error(fmt::format("probing found no call that {} takes. Its first complaint: {}", subject_.label,
                              first_complaint_));
    throw Error(fmt::format(
        "the parameter names of {} do not tell the order of its axes, and a small call was wrong in every "
        "order "
        "that attnfuzz knows. To have it judged, give --layout{}",
        subject_.label, stated_.guesses.has(Guess::cache) ? R"(, and "cache_layouts" in its contract)" : ""));
  }

 private:
  /// Returns whether the first right call was a causal one, or nothing if none was right.
  std::optional<bool> mask_that_is_right(const Contract& order) {
    Subject trial = subject_;
    trial.contract = order;
    Worker worker(trial, settings_);
    for (const bool causal : {false, true}) {
      if (causal ? order.not_probed.has(Feature::causal) : order.always.has(Feature::causal)) continue;
      if (is_first_taken_right(worker, easy_cases(order, causal))) return causal;
    }
    return std::nullopt;
  }

  bool is_first_taken_right(Worker& worker, const std::vector<Case>& cases) {
    for (const Case& c : cases) {
      if (!is_valid(c)) continue;
      const Outcome outcome = run_warily(worker, c);
      if (!outcome.failed_with(Fault::refusal) && !outcome.failed_with(Fault::error)) {
        was_taken_ = true;
        return !outcome.failure;
      }
      if (first_complaint_.empty()) first_complaint_ = outcome.failure->detail;
    }
    return false;
  }

  Contract with_mask(Contract order, bool causal, std::vector<std::string>& found) const {
    if (!stated_.guesses.has(Guess::causal)) return order;
    found.emplace_back(causal ? "it is always causal" : "it is never causal");
    (causal ? order.always : order.not_probed).set(Feature::causal);
    order.features.set(Feature::causal, causal);
    for (const auto& [feature, needed] : order.only_with) {
      if (!causal && needed == Feature::causal) order.not_probed.set(feature);
    }
    return order;
  }

  const Subject& subject_;
  const WorkerSettings& settings_;
  const Contract& stated_;
  bool was_taken_ = false;
  std::string first_complaint_;
};

}  // namespace

Outcome run_warily(Worker& worker, const Case& c, double patience) {
  for (bool is_fresh = false;; is_fresh = true) {
    try {
      Outcome outcome = worker.run(c, patience);
      if (outcome.failure && is_numerical(outcome.failure->fault)) worker.stop();
      return outcome;
    } catch (const DiedAfterSubject& death) {
      if (is_fresh) return {Failure{Fault::crash, 0, death.what()}};
    }
  }
}

Contract with_found_conventions(const Subject& subject, const WorkerSettings& settings, ProbingNotes& notes) {
  const auto& stated = subject.contract.as<Contract>();
  if ((stated.guesses & EnumSet{Guess::form, Guess::cache, Guess::causal}).empty()) return stated;
  std::vector<std::string> found;
  Contract contract = ConventionSearch(subject, settings).run(found);
  if (!found.empty())
    notes.remarks.push_back(fmt::format("small calls showed that {}", fmt::join(found, ", and that ")));
  return contract;
}

}  // namespace attnfuzz::attention
