#include "properties/probe.hpp"

#include <algorithm>

#include "problem/error.hpp"
#include "properties/directed.hpp"

namespace attnfuzz {
namespace {

const std::vector<int> kHeadSizes{64, 128, 8, 16, 32, 40, 48, 72, 80, 96, 112, 160, 192, 224, 256};
const std::vector<int> kPageSizes{16, 256, 1, 2, 3, 4, 7, 8, 12, 24, 32, 48, 64, 96, 128, 192, 512};

class Prober {
 public:
  Prober(const Subject& subject, const WorkerSettings& settings)
      : stated_(subject.contract), worker_(subject, settings) {}

  Contract run() {
    const Contract base = find_base();
    Contract found = base;
    found.dtypes = {};
    for (const Dtype dtype : dtypes()) {
      Contract one = base;
      one.dtypes = {dtype};
      found.dtypes.set(dtype, !open(Probed::dtypes) || accepts_plain(one));
    }
    found.head_dims =
        open(Probed::head_dims) ? accepted_sizes(base, &Contract::head_dims, kHeadSizes) : stated_.head_dims;
    found.page_sizes = stated_.page_sizes;
    if (may_have(Feature::paged)) probe_paging(base, found);
    if (open(Probed::features)) probe_features(found);
    found.unstated = {};
    found.not_probed = {};
    return found;
  }

 private:
  bool open(Probed part) const { return stated_.unstated.has(part); }

  bool may_have(Feature feature) const {
    return stated_.has(feature) || (open(Probed::features) && !stated_.not_probed.has(feature));
  }

  std::vector<Dtype> dtypes() const {
    return open(Probed::dtypes) ? std::vector{Dtype::bf16, Dtype::fp16, Dtype::fp32}
                                : stated_.dtypes.members();
  }

  bool accepts(const Case& c) {
    const Outcome outcome = worker_.run(c, patience_);
    // A refusal comes at once, so a subject that hangs is not waited for again.
    if (outcome.failed_with(Fault::hang)) patience_ = 0.01;
    if (outcome.failed_with(Fault::refusal) && first_refusal_.empty())
      first_refusal_ = outcome.failure->detail;
    return !outcome.failed_with(Fault::refusal);
  }
  bool accepts_plain(const Contract& contract) { return accepts({{plain_call(contract)}}); }

  static Contract paged_only(Contract contract) {
    contract.features = (contract.features | Features{Feature::paged}) - Features{Feature::packed};
    return contract;
  }

  /// The forms in which the subject might take its plainest call.
  std::vector<Contract> forms() const {
    std::vector<Contract> found;
    for (const Features always : {Features{}, Features{Feature::causal}, Features{Feature::lse},
                                  Features{Feature::causal, Feature::lse}}) {
      Contract form = stated_;
      form.always = form.always | always;
      form.features = form.features | always;
      if (!(always & stated_.not_probed).empty()) continue;
      form.features.set(Feature::packed, may_have(Feature::packed));
      if (form.has(Feature::packed)) found.push_back(form);
      for (const int size :
           open(Probed::page_sizes) ? kPageSizes : std::vector{stated_.page_sizes.nearest(16)}) {
        form.page_sizes.listed = {size};
        if (may_have(Feature::paged)) found.push_back(paged_only(form));
      }
      if (!open(Probed::features)) break;
    }
    return found;
  }

  /// A contract of one type and size whose plainest call the subject takes.
  Contract find_base() {
    for (Contract form : forms()) {
      for (const Dtype dtype : dtypes()) {
        for (const int size :
             open(Probed::head_dims) ? kHeadSizes : std::vector{stated_.head_dims.nearest(64)}) {
          form.dtypes = {dtype};
          form.head_dims.listed = {size};
          if (accepts_plain(form)) return form;
        }
      }
    }
    throw Error("probing found no call that " + worker_.subject().label +
                " takes; state its contract. Its first refusal: " + first_refusal_);
  }

  Sizes accepted_sizes(Contract trial, Sizes Contract::* member, const std::vector<int>& candidates) {
    Sizes accepted = stated_.*member;
    for (const int size : candidates) {
      (trial.*member).listed = {size};
      if (accepts_plain(trial)) accepted.listed.push_back(size);
    }
    std::sort(accepted.listed.begin(), accepted.listed.end());
    return accepted;
  }

  void probe_paging(const Contract& base, Contract& found) {
    found.features = open(Probed::features) ? base.features : stated_.features;
    if (!open(Probed::page_sizes)) return found.features.set(Feature::paged);
    found.page_sizes = accepted_sizes(paged_only(base), &Contract::page_sizes, kPageSizes);
    if (!open(Probed::features) && found.page_sizes.listed.empty()) {
      throw Error(worker_.subject().label +
                  " claims pages but refuses every usual page size; state \"page_sizes\"");
    }
    found.features.set(Feature::paged, !found.page_sizes.listed.empty());
  }

  /// A graph cannot be refused, so it has to be claimed. What every subject is expected to handle is not
  /// probed: refusing it is a fault until the contract lists it under "without".
  void probe_features(Contract& found) {
    const Contract before = found;
    const Features settled = kExpectedFeatures | kPlannerFeatures | found.features |
                             Features{Feature::packed, Feature::paged, Feature::graph};
    for (const Feature feature : every<Feature>()) {
      if (settled.has(feature) || !may_have(feature)) continue;
      Contract trial = before;
      trial.features = found.features | Features{feature};
      if (!consistent(trial.features).has(feature)) continue;
      found.features.set(feature, accepts(directed_case(trial, feature)));
    }
    if (found.head_dims.nearest(1) == found.head_dims.nearest(limits::kHeadSize))
      found.features.set(Feature::v_head_size, false);
    found.features = consistent(found.features);
  }

  Contract stated_;
  Worker worker_;
  double patience_ = 1;
  std::string first_refusal_;
};

}  // namespace

Contract probe_contract(const Subject& subject, const WorkerSettings& settings) {
  return subject.contract.unstated.empty() ? subject.contract : Prober(subject, settings).run();
}

}  // namespace attnfuzz
