// Whole cases on any subject. Its code may give no coverage, so a case is also worth keeping if it has a new
// pair of traits: faults hide where features cross.
#include <bit>

#include "fuzz/target.hpp"
#include "harness/library.hpp"
#include "harness/worker/worker.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/property.hpp"

namespace attnfuzz::fuzz {
namespace {

using Traits = std::vector<std::uint64_t>;

/// Whether a length is at a multiple of `tile`, just before one, just after, or elsewhere.
int edge_of(int length, int tile) {
  const int rest = length % tile;
  return rest <= 1 ? rest : rest == tile - 1 ? 2 : 3;
}

int magnitude_of(std::int64_t count) { return std::bit_width(static_cast<std::uint64_t>(count)) / 2; }

Traits traits_of(const Call& call, Features exercised) {
  Traits traits;
  const auto add = [&](std::uint64_t axis, auto value) {
    traits.push_back(mix_bits(axis << 32U | static_cast<std::uint32_t>(value)));
  };
  const Placement& placement = call.placement;
  const Extents extents = extents_of(call);
  const int page = placement.paging ? placement.paging->page_size : 0;
  std::uint64_t axis = 0;
  for (const Feature feature : exercised.members()) add(axis, feature);
  add(++axis, call.dtype);
  add(++axis, call.heads.qk_size % 32 == 0 ? call.heads.qk_size : call.heads.qk_size / 64);
  add(++axis, std::min(call.heads.group(), 9));
  add(++axis, call.values.scores);
  add(++axis, call.values.v);
  add(++axis, placement.unused);
  add(++axis, magnitude_of(placement.splits));
  add(++axis, 2 * magnitude_of(page) + (std::has_single_bit(static_cast<unsigned>(page)) ? 1 : 0));
  add(++axis, magnitude_of(extents.batch));
  add(++axis, magnitude_of(extents.max_q_len));
  add(++axis, magnitude_of(extents.max_kv_len));
  for (const int tile : {16, 64, std::max(page, 1)}) {
    add(++axis, edge_of(extents.max_q_len, tile));
    add(++axis, edge_of(extents.max_kv_len, tile));
  }
  return traits;
}

/// The mode, and for each pair of neighbours how the two stand to the threshold, their prompts and each
/// other.
Traits traits_of(const SplitCase& c) {
  const auto kind_of = [&](const SplitRequest& request) {
    const int length = request.scheduled == 0 ? 0 : 2 + std::clamp(request.scheduled - c.threshold, -1, 1);
    return 3 * length + (request.computed == 0 ? 0 : request.computed < request.prompt ? 1 : 2);
  };
  std::uint64_t mode = std::min<std::size_t>(c.cuts.size(), 2);
  for (const bool on : {c.uniform, c.short_extends_as_decodes, c.reorder, c.padding_tokens > 0})
    mode = 2 * mode + (on ? 1 : 0);
  Traits traits{mix_bits(~mode), mix_bits(magnitude_of(std::ssize(c.requests)))};
  for (std::size_t i = 1; i < std::min<std::size_t>(c.requests.size(), 4); ++i) {
    const SplitRequest& before = c.requests[i - 1];
    const int step = before.scheduled == c.requests[i].scheduled ? 1 : 2;
    traits.push_back(mix_bits((16 * step + kind_of(before)) * 16 + kind_of(c.requests[i])));
  }
  return traits;
}

Traits pairs_of(const Traits& traits) {
  Traits pairs;
  for (std::size_t i = 0; i < traits.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) pairs.push_back(traits[i] + traits[j]);
  }
  return pairs;
}

class AnySubject final : public Target {
 public:
  AnySubject(const Contract& contract, Size largest, std::function<Outcome(const Case&)> run)
      : source_(contract, 0), max_work_(contract.max_work), largest_(largest), run_(std::move(run)) {}

  std::vector<std::string> kinds() const override {
    std::vector<std::string> kinds;
    for (const Property* property : source_.properties()) kinds.emplace_back(property->name);
    return kinds;
  }

  Execution run(std::string_view bytes) override {
    const Shown input = show(bytes);
    const Case& c = *input.c;
    if (work_of(c) > max_work_) return {.kind = input.kind, .reached = false, .too_large = true};
    Execution trial{input.kind, run_(c)};
    trial.reached = trial.outcome.failure || trial.outcome.tally.judged > 0;
    trial.tested.add(c);
    trial.traits =
        pairs_of(c.split ? traits_of(*c.split) : traits_of(c.calls.back(), trial.outcome.exercised));
    return trial;
  }

  Shown show(std::string_view bytes) const override {
    ByteChoices choices(bytes);
    DrawnCase drawn = source_.draw(choices, largest_);
    const auto& all = source_.properties();
    const auto kind = std::find(all.begin(), all.end(), drawn.property) - all.begin();
    return {.kind = static_cast<std::size_t>(kind), .c = std::move(drawn.c)};
  }

 private:
  CaseSource source_;
  std::int64_t max_work_;
  Size largest_;
  std::function<Outcome(const Case&)> run_;
};

}  // namespace

std::unique_ptr<Target> through_worker(const Subject& subject, const WorkerSettings& settings) {
  const auto worker = std::make_shared<Worker>(subject, settings);
  return std::make_unique<AnySubject>(subject.contract, Size::medium,
                                      [=](const Case& c) { return worker->run(c); });
}

std::unique_ptr<Target> in_process(const Subject& subject, const WorkerSettings& settings) {
  struct Loaded {
    std::unique_ptr<Device> device = open_cpu();
    std::optional<Runner> runner;
  };
  const auto loaded = std::make_shared<Loaded>();
  loaded->runner.emplace(load_subjects(subject.library).at(subject.index), subject.contract, *loaded->device,
                         settings.method);
  return std::make_unique<AnySubject>(subject.contract, Size::tiny,
                                      [=](const Case& c) { return loaded->runner->run(c); });
}

}  // namespace attnfuzz::fuzz
