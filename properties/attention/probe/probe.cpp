// Finds what a contract leaves unstated, by trying small calls on the subject.
#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <ranges>

#include "harness/worker/spare_workers.hpp"
#include "problem/attention/describe.hpp"
#include "problem/attention/features_used.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/generate/directed.hpp"
#include "properties/attention/operation.hpp"
#include "properties/attention/probe/conventions.hpp"
#include "properties/attention/probe/features.hpp"
#include "properties/attention/probe/limits.hpp"
#include "support/error.hpp"
#include "support/stopwatch.hpp"

namespace attnfuzz::attention {
namespace {

const std::vector<int> kHeadSizes{64, 128, 8, 16, 32, 40, 48, 72, 80, 96, 112, 160, 192, 224, 256};
/// FlashAttention stops at 256, so a kernel may assume that limit without checking it. These sizes are
/// claimed only if the kernel gets them right.
const std::vector<int> kWideHeadSizes{320, 512};
const std::vector<int> kPageSizes{16, 256, 1, 2, 3, 4, 7, 8, 12, 24, 32, 48, 64, 96, 128, 192, 512};

/// A refusal is believed only if the subject repeats it this many times.
constexpr int kRefusalRepeats = 2;

/// If one size takes this long, the subject probably compiles for each, so spare workers try the others at
/// once. Only their passes are believed. Any other call is repeated by the one worker that does all the
/// probing.
constexpr double kSlowProbeSeconds = 0.25;

/// A causal mask tells most conventions apart. Only a left window, or a right window of 0 without a causal
/// mask, tells `position` from `position_without_window`.
std::vector<Case> cases_for_alibi_shift(const Contract& found) {
  std::vector<Case> cases;
  for (const Options& options :
       {Options{.causal = true}, Options{.causal = true, .window_left = 3}, Options{.window_right = 0}}) {
    Call call = plain_call(found);
    call.options = options;
    for (const Feature feature : {Feature::alibi, Feature::lse}) add_feature(found, feature, call);
    conform(call, found);
    cases.push_back({{call}});
  }
  return cases;
}

std::optional<Fault> first_fault(Worker& worker, const std::vector<Case>& cases, double patience) {
  for (const Case& c : cases) {
    if (const Outcome outcome = worker.run(c, patience); outcome.failure) return outcome.failure->fault;
  }
  return std::nullopt;
}

class Prober {
 public:
  Prober(const Subject& subject, const WorkerSettings& settings, ProbingNotes& notes)
      : stated_(subject.contract.as<Contract>()),
        settings_(settings),
        worker_(subject, settings),
        spares_(subject, settings),
        notes_(notes) {}

  Contract run() {
    const std::optional<Contract> taken = find_base();
    check_layout(taken);
    if (!taken) {
      throw Error(
          fmt::format("probing found no call that {} takes; state its contract. Its first refusal: {}",
                      label(), first_refusal_));
    }
    Contract base = *taken;
    Limits limits(stated_, [this](const Case& c) { return reply_to(c); }, notes_);
    limits.widen_lengths(base);
    Contract found = base;
    found.head_dims =
        open(Probed::head_dims) ? accepted_sizes(base, &Contract::head_dims, kHeadSizes) : stated_.head_dims;
    probe_dtypes(base, found);
    found.page_sizes = stated_.page_sizes;
    if (may_have(Feature::paged)) probe_paging(base, found);
    const bool has_open_limits = std::exchange(is_lenient_, false);
    if (open(Probed::features)) {
      const Features candidates =
          (kAttentionFeatures & Features::where([&](Feature one) { return may_have(one); })) -
          stated_.claimed_if_right -
          (has_open_limits ? kUnpromised | Features{Feature::top_left} : Features{});
      probe_features([this](const Case& c) { return accepts(c); }, candidates, found);
      probe_alibi_shift(found);
    }
    is_lenient_ = has_open_limits;
    if (has_open_limits) limits.add_features(found);
    if (open(Probed::head_dims)) probe_wide_heads(found);
    for (const Feature feature : (stated_.claimed_if_right - stated_.not_probed).members())
      probe_if_right(feature, found);
    limits.finish(found);
    found.unstated = {};
    found.guesses = {};
    found.not_probed = found.also_probed = found.claimed_if_right = {};
    if (!first_unclear_.empty()) {
      throw Error(fmt::format(
          "probing cannot tell whether the subject refuses this call or has a fault: {}\nIf it should take "
          "the call, fix it. If not, make it raise NotImplementedError there, or give --contract a file that "
          "leaves such calls out, as this one does:\n{}",
          first_unclear_, contract_text(found)));
    }
    return found;
  }

 private:
  const std::string& label() const { return worker_.subject().label; }
  bool open(Probed part) const { return stated_.unstated.has(part); }

  bool may_have(Feature feature) const {
    const Features closed = stated_.not_probed | (kOptInFeatures - stated_.also_probed);
    return stated_.has(feature) || (open(Probed::features) && !closed.has(feature));
  }

  std::vector<Dtype> dtypes() const {
    return open(Probed::dtypes) ? std::vector{Dtype::bf16, Dtype::fp16, Dtype::fp32}
                                : stated_.dtypes.members();
  }

  Outcome try_case(const Case& c) {
    Outcome outcome = stated_.guesses.empty() ? worker_.run(c, patience_) : run_warily(worker_, c, patience_);
    // A refusal is immediate, so after one hang the later calls get only a short timeout.
    if (outcome.failed_with(Fault::hang)) patience_ = 0.01;
    return outcome;
  }

  static bool is_unclear(const Outcome& outcome) {
    return outcome.failed_with(Fault::error) && outcome.failure->detail.ends_with(kMayBeRefusal);
  }

  Reply reply_to(const Case& c) {
    const Outcome outcome = try_case(c);
    if (outcome.failed_with(Fault::refusal) || (is_lenient_ && outcome.failed_with(Fault::error)))
      return Reply::declined;
    if (outcome.failure) notes_.failed.emplace_back(c);
    return outcome.failure ? Reply::wrong : Reply::right;
  }

  bool accepts(const Case& c) {
    const Outcome outcome = try_case(c);
    if (is_lenient_ && outcome.failed_with(Fault::error)) {
      if (first_refusal_.empty()) first_refusal_ = outcome.failure->detail;
      return false;
    }
    if (!outcome.failed_with(Fault::refusal) && !is_unclear(outcome)) {
      if (outcome.failure) notes_.failed.emplace_back(c);
      return true;
    }
    const std::string& detail = outcome.failure->detail;
    const std::string call = describe(c.calls.front());
    if (first_refusal_.empty()) first_refusal_ = detail;
    if (is_unclear(outcome)) {
      if (first_unclear_.empty()) first_unclear_ = fmt::format("{}\n{}", call, detail);
      return false;
    }
    for (int repeat = 0; repeat < kRefusalRepeats; ++repeat) {
      if (try_case(c).failed_with(Fault::refusal)) continue;
      throw Error(fmt::format(
          "the subject refused a call and then took the very same one, so probing cannot find its contract. "
          "A refusal must depend only on the call's arguments. The call: {}\n{}",
          call, detail));
    }
    return false;
  }
  bool accepts_plain(const Contract& contract) { return accepts({{plain_call(contract)}}); }

  static Contract paged_only(Contract contract) {
    contract.features = (contract.features | Features{Feature::paged}) - Features{Feature::packed};
    return contract;
  }

  /// Returns the stated contract, its restrictions to q_len == kv_len and to q_len == 1, and then each of
  /// those in whole tiles. If the limits are a guess, the order is the opposite, because Limits widens them
  /// later.
  std::vector<Contract> length_forms() const {
    if (!open(Probed::features)) return {stated_};
    std::vector<Contract> found(3, stated_);
    found[1].lengths.set(LengthRule::q_equals_kv,
                         stated_.max_q_len > 1 || stated_.lengths.has(LengthRule::q_equals_kv));
    found[2].max_q_len = 1;
    if (is_lenient_) {
      std::swap(found[0], found[1]);
      for (Contract& form : found) form.features = form.features - kUnpromised;
    }
    std::vector<Contract> tiled;
    for (const int tile : {128, 256, 192}) {
      for (Contract form : found) {
        if (stated_.has_length_multiples() || form.max_kv_len < tile) continue;
        form.q_len_multiple = form.max_q_len < tile ? 1 : tile;
        form.kv_len_multiple = tile;
        tiled.push_back(std::move(form));
      }
    }
    found.insert(is_lenient_ ? found.begin() : found.end(), tiled.begin(), tiled.end());
    return found;
  }

  /// The variants of the contract under which the subject might accept a plain call.
  std::vector<Contract> forms(const Contract& lengths) const {
    std::vector<Contract> found;
    for (const Features always : {Features{}, Features{Feature::causal}, Features{Feature::lse},
                                  Features{Feature::causal, Feature::lse}}) {
      Contract form = lengths;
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

  /// Finds a contract with one type and one head size whose plain call the subject accepts.
  std::optional<Contract> find_base() {
    // The usual head sizes are tried with every kind of lengths, and the others only with the first kinds.
    constexpr std::size_t kUsualSizes = 2;
    constexpr std::size_t kFirstKinds = 3;
    const std::vector<int> sizes =
        open(Probed::head_dims) ? kHeadSizes : std::vector{stated_.head_dims.nearest(64)};
    const std::span<const int> all = sizes;
    const std::vector<Contract> kinds = length_forms();
    const std::size_t usual = std::min(kUsualSizes, sizes.size());
    if (auto found = find_base_among(kinds, all.first(usual))) return found;
    return find_base_among(std::span(kinds).first(std::min(kFirstKinds, kinds.size())), all.subspan(usual));
  }

  std::optional<Contract> find_base_among(std::span<const Contract> kinds, std::span<const int> sizes) {
    for (const Contract& lengths : kinds) {
      for (Contract form : forms(lengths)) {
        for (const Dtype dtype : dtypes()) {
          for (const int size : sizes) {
            form.dtypes = {dtype};
            form.head_dims.listed = {size};
            if (accepts_plain(form)) return form;
          }
        }
      }
    }
    return std::nullopt;
  }

  bool is_right_in(const std::optional<Contract>& base) {
    return base && !try_case({{plain_call(*base)}}).failure;
  }

  /// The order of a function's axes is only guessed from its parameter names. If a plain call is wrong, but
  /// right with heads and tokens exchanged, then the guess was wrong.
  void check_layout(const std::optional<Contract>& base) {
    if (!worker_.subject().amendable || stated_.form == Form::thd || !stated_.guesses.empty() ||
        is_right_in(base))
      return;
    Subject other = worker_.subject();
    const Form form = other.contract.as<Contract>().form =
        stated_.form == Form::bshd ? Form::bhsd : Form::bshd;
    ProbingNotes ignored;
    Prober exchanged(other, settings_, ignored);
    exchanged.patience_ = patience_;
    if (!exchanged.is_right_in(exchanged.find_base())) return;
    throw Error(fmt::format(
        "{0} was given its tensors in the layout {1}, but it computes attention in the layout {2}. If that "
        "is what it should do, say so with --layout {2}, or with @attnfuzz.subject(layout=\"{2}\")",
        label(), name_of(stated_.form), name_of(form)));
  }

  Sizes accepted_sizes(Contract trial, Sizes Contract::* member, const std::vector<int>& candidates) {
    std::vector<attnfuzz::Case> cases;
    for (const int size : candidates) {
      (trial.*member).listed = {size};
      cases.emplace_back(Case{{plain_call(trial)}});
    }
    Sizes accepted = stated_.*member;
    std::vector<bool> passed;
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const Stopwatch watch;
      if ((!passed.empty() && passed[i]) || accepts(cases[i].as<Case>()))
        accepted.listed.push_back(candidates[i]);
      if (passed.empty() && watch.seconds() > kSlowProbeSeconds && stated_.compiles())
        passed = spares_.passes(cases, i + 1, patience_);
    }
    std::sort(accepted.listed.begin(), accepted.listed.end());
    return accepted;
  }

  /// A wider type can need too much shared memory at the largest head size. A contract has one list of sizes
  /// for all types, so such a type is left out.
  void probe_dtypes(const Contract& base, Contract& found) {
    found.dtypes = {};
    for (const Dtype dtype : dtypes()) {
      Contract one = base;
      one.dtypes = {dtype};
      Contract largest = one;
      largest.head_dims.listed = {found.head_dims.nearest(limits::kHeadSize)};
      found.dtypes.set(dtype, !open(Probed::dtypes) || base.dtypes.has(dtype) ||
                                  (accepts_plain(one) && accepts_plain(largest)));
    }
  }

  bool is_right(const Contract& trial, const Call& call) {
    const Case c{{call}};
    return is_valid(c) && !violation(trial, c) && !try_case(c).failure;
  }

  void probe_wide_heads(Contract& found) {
    if (!found.head_dims.has(kHeadSizes.back())) return;
    for (const int size : kWideHeadSizes) {
      Contract one = found;
      one.head_dims.listed = {size};
      const auto is_right_in_type = [&](Dtype dtype) {
        one.dtypes = {dtype};
        return is_right(one, plain_call(one));
      };
      // The widest type is the likeliest to need too much shared memory.
      if (std::ranges::all_of(std::views::reverse(found.dtypes.members()), is_right_in_type))
        found.head_dims.listed.push_back(size);
    }
  }

  /// V's head size must work whether it is the smaller or the larger.
  void probe_if_right(Feature feature, Contract& found) {
    Contract trial = found;
    trial.features.set(feature);
    Call call = directed_case(trial, feature).calls.front();
    if (!features_used(call).has(feature) || !is_right(trial, call)) return;
    if (feature == Feature::v_head_size) std::swap(call.heads.qk_size, call.heads.v_size);
    if (feature != Feature::v_head_size || is_right(trial, call)) found = trial;
  }

  void probe_paging(const Contract& base, Contract& found) {
    found.features = open(Probed::features) ? base.features : stated_.features;
    if (!open(Probed::page_sizes)) return found.features.set(Feature::paged);
    found.page_sizes = accepted_sizes(paged_only(base), &Contract::page_sizes, kPageSizes);
    if (!open(Probed::features) && found.page_sizes.listed.empty()) {
      throw Error(label() + " claims pages but refuses every usual page size; state \"page_sizes\"");
    }
    found.features.set(Feature::paged, !found.page_sizes.listed.empty());
  }

  /// Kernels with the same signature differ in their ALiBi shift, so a guessed shift is checked.
  void probe_alibi_shift(Contract& found) {
    if (!worker_.subject().amendable || !found.features.has_all({Feature::alibi, Feature::lse})) return;
    const std::vector<Case> cases = cases_for_alibi_shift(found);
    if (first_fault(worker_, cases, patience_) != Fault::wrong_lse) return;
    for (const AlibiShift shift : every<AlibiShift>()) {
      if (shift == stated_.conventions.alibi_shift) continue;
      Subject subject = worker_.subject();
      subject.contract.as<Contract>().conventions.alibi_shift = shift;
      Worker under_shift(subject, settings_);
      // Any other fault is one for the run to report, and says nothing against this convention.
      if (first_fault(under_shift, cases, 1) == Fault::wrong_lse) continue;
      found.conventions.alibi_shift = shift;
      return;
    }
  }

  Contract stated_;
  WorkerSettings settings_;
  Worker worker_;
  SpareWorkers spares_;
  double patience_ = 1;
  std::string first_refusal_;
  std::string first_unclear_;
  ProbingNotes& notes_;
  /// Any exception counts as a refusal, because the call has something that the signature does not promise.
  bool is_lenient_ = stated_.guesses.has(Guess::limits);
};

}  // namespace

Contract probed(const Contract& /*stated*/, const Subject& subject, const WorkerSettings& settings,
                ProbingNotes& notes) {
  Subject settled = subject;
  settled.contract = with_found_conventions(subject, settings, notes);
  return Prober(settled, settings, notes).run();
}

}  // namespace attnfuzz::attention
