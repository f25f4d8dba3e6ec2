#include "properties/operations.hpp"

#include <bit>

#include "properties/attention/large/models.hpp"
#include "properties/attention/operation.hpp"
#include "properties/backward/operation.hpp"
#include "properties/case_gen.hpp"
#include "properties/delta/operation.hpp"
#include "properties/merge/draw.hpp"
#include "properties/planner/draw.hpp"
#include "support/error.hpp"

namespace attnfuzz {
namespace {

// An operation must have properties_of(), simpler_cases() and remove_feature(). These defaults stand in for
// the other functions, unless it has its own.
std::vector<DirectedCase> directed_cases(const BasicContract& /*contract*/) { return {}; }
DrawnCase draw_turn(const BasicContract& /*contract*/, const Turn& turn) { return turn.draw_any(); }
TurnPlace turn_place(const BasicContract& contract, const RunScale& /*scale*/, std::int64_t turn,
                     bool /*has_main*/) {
  return {configuration_number(turn, contract)};
}
std::int64_t sweep_length(const BasicContract& /*contract*/) { return 0; }
std::optional<PlanRules> plan_rules(const BasicContract& /*contract*/, const RunScale& /*scale*/) {
  return std::nullopt;
}
std::vector<Dimension> dimensions_of(const auto&... /*arguments*/) { return {}; }
std::vector<Case> revealing_values(const auto&... /*arguments*/) { return {}; }
void reseed(const auto& /*c*/, int /*step*/) {}
std::optional<Case> thin_case(const BasicContract& /*contract*/, Choices& /*choices*/) {
  return std::nullopt;
}
Features implied_features(const BasicContract& /*contract*/) { return {}; }
auto with_every_claim(const auto& contract) { return contract; }
std::vector<FurtherCase> further_cases(const auto&... /*arguments*/) { return {}; }
const char* claim_needed(const auto& /*c*/) { return nullptr; }
Traits own_traits(const auto& /*c*/) { return {}; }
auto probed(const auto& stated, const auto&... /*arguments*/) { return stated; }

/// Whether a length is at a multiple of `tile`, just before one, just after one, or elsewhere.
int edge_of(int length, int tile) {
  const int rest = length % tile;
  return rest <= 1 ? rest : rest == tile - 1 ? 2 : 3;
}

int magnitude_of(std::int64_t count) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(count))) / 2;
}

}  // namespace

const std::vector<Property>& all_properties() {
  static const std::vector<Property> all = [] {
    std::vector<Property> list;
    Operations::for_each(
        [&](auto operation) { std::ranges::copy(properties_of(operation), std::back_inserter(list)); });
    return list;
  }();
  return all;
}

const Property& main_property(const OperationInfo& operation) {
  return *std::ranges::find(all_properties(), std::string_view(operation.case_key), &Property::case_key);
}

RunScale scale_for(const Worker& worker) {
  const Subject& subject = worker.subject();
  // A subject with a worker of its own is in Python, where even a plain reference uses fast matrix products.
  const bool is_vectorised = !subject.worker.empty() && !subject.has_default_budget;
  // An untrusted subject is judged on the host, so it gets the host's sizes.
  const bool on_gpu = subject.device == DeviceKind::cuda;
  return RunScale(on_gpu && !subject.is_untrusted ? Speed::gpu
                  : on_gpu || is_vectorised       ? Speed::host
                                                  : Speed::slow,
                  worker.most_work());
}

std::vector<DirectedCase> directed_cases_for(const Contract& contract) {
  return std::visit([](const auto& own) { return directed_cases(own); }, contract.body);
}

DrawnCase case_for_turn(const Contract& contract, const Turn& turn) {
  return std::visit([&](const auto& own) { return draw_turn(own, turn); }, contract.body);
}

TurnPlace place_of_turn(const Contract& contract, const RunScale& scale, std::int64_t turn, bool has_main) {
  return std::visit([&](const auto& own) { return turn_place(own, scale, turn, has_main); }, contract.body);
}

std::int64_t sweep_length_for(const Contract& contract) {
  return std::visit([](const auto& own) { return sweep_length(own); }, contract.body);
}

std::optional<PlanRules> plan_rules_for(const Contract& contract, const RunScale& scale) {
  return std::visit([&](const auto& own) { return plan_rules(own, scale); }, contract.body);
}

LikeModel model_like(std::string_view config, const Contract* contract) {
  const std::vector<attention::Model> layers = attention::read_model_config(config);
  if (contract == nullptr) return {};
  const auto* of_backward = std::get_if<backward::Contract>(&contract->body);
  const attention::Contract* own =
      of_backward != nullptr ? of_backward : std::get_if<attention::Contract>(&contract->body);
  if (own == nullptr)
    throw Error(std::string("--like is for attention, and this subject is ") + contract->operation().subject);
  const attention::TakenLayers taken = attention::layers_taken(*own, layers);
  return {taken.layers, taken.description};
}

std::optional<Case> thin_case_for(const Contract& contract, Choices& choices) {
  return std::visit([&](const auto& own) -> std::optional<Case> { return thin_case(own, choices); },
                    contract.body);
}

std::vector<CaseEdit> simplifications(const Case& c, const Contract& contract) {
  return visit_both(c, contract, []<class Body>(const Body& body, const auto& own) {
    std::vector<CaseEdit> edits;
    // An operation gives either whole cases or, where those would be large, edits.
    for (auto& step : simpler_cases(body, own)) {
      edits.emplace_back([kept = std::move(step)](Case& edited) {
        if constexpr (std::is_invocable_v<decltype(kept), Body&>) {
          kept(edited.as<Body>());
        } else {
          edited.body = kept;
        }
      });
    }
    return edits;
  });
}

Case without_feature(Case c, Feature feature, const Contract& contract) {
  visit_both(c, contract, [&](auto& body, const auto& own) { remove_feature(body, feature, own); });
  return c;
}

std::vector<FurtherCase> further_cases_for(const Case& c, int call, const Contract& contract,
                                           const CanRun& can_run) {
  return visit_both(c, contract, [&](const auto& body, const auto& own) {
    return further_cases(body, call, own, can_run);
  });
}

std::vector<Dimension> dimensions_for(const Case& c, int call, const Contract& contract) {
  return visit_both(c, contract,
                    [&](const auto& body, const auto& own) { return dimensions_of(body, call, own); });
}

std::vector<Case> revealing_values_for(const Case& c, int call) {
  return std::visit([&](const auto& body) { return revealing_values(body, call); }, c.body);
}

Case reseeded(Case c, int step) {
  std::visit([&](auto& body) { reseed(body, step); }, c.body);
  return c;
}

Features needs_of(const Case& c, const Contract& contract) {
  Features implied = visit_both(
      c, contract, [](const auto&, const auto& own) { return own.always | implied_features(own); });
  if (const auto marker = c.operation().marker) implied.set(*marker);
  return features_used(c) - implied;
}

bool is_at_most_just_outside(const Contract& contract, const Case& c) {
  return !violation(
      std::visit([](const auto& own) -> Contract { return with_every_claim(own); }, contract.body), c);
}

const char* claim_behind(const Case& c) {
  return std::visit([](const auto& body) { return claim_needed(body); }, c.body);
}

Traits traits_of(const Case& c, Features exercised) {
  Traits traits = std::visit([](const auto& body) { return own_traits(body); }, c.body);
  std::uint64_t axis = 0;
  const auto add = [&](auto value) { traits.push_back(++axis << 32U | static_cast<std::uint32_t>(value)); };
  const CallSizes sizes = sizes_of(c).back();
  const auto value_of = [&](Quantity quantity) {
    return sizes.quantities.contains(quantity) ? sizes.quantities.at(quantity) : 0;
  };
  const int head_dim = value_of(Quantity::head_dim);
  const int page = value_of(Quantity::page_size);
  add(sizes.dtype.value_or(Dtype{}));
  add(head_dim % 32 == 0 ? head_dim : head_dim / 64);
  add(std::min(value_of(Quantity::group), 9));
  add(magnitude_of(value_of(Quantity::splits)));
  add(2 * magnitude_of(page) + (std::has_single_bit(static_cast<unsigned>(page)) ? 1 : 0));
  add(magnitude_of(sizes.items));
  std::array<int, 2> longest{};
  for (const auto& [q, kv] : sizes.lengths)
    longest = {std::max(longest[0], q), std::max(longest[1], kv.value_or(0))};
  for (const int length : longest) {
    add(magnitude_of(length));
    for (const int tile : {16, 64, std::max(page, 1)}) add(edge_of(length, tile));
  }
  for (const Feature feature : exercised.members())
    traits.push_back((axis + 1) << 32U | static_cast<std::uint32_t>(feature));
  std::ranges::transform(traits, traits.begin(), mix_bits);
  return traits;
}

Contract probe_contract(const Subject& subject, const WorkerSettings& settings, ProbingNotes* notes) {
  if (subject.contract->unstated.empty()) return subject.contract;
  ProbingNotes own_notes;
  Contract found =
      std::visit([&](const auto& own) -> Contract { return probed(own, subject, settings, own_notes); },
                 subject.contract.body);
  std::erase_if(own_notes.failed, [&](const Case& c) { return violation(found, c).has_value(); });
  if (notes != nullptr) *notes = std::move(own_notes);
  return found;
}

}  // namespace attnfuzz
