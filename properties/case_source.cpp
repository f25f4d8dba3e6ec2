#include "properties/case_source.hpp"

#include <algorithm>

#include "properties/case_gen.hpp"
#include "support/error.hpp"

namespace attnfuzz {

void check_property_names(std::span<const std::string> names) {
  for (const std::string& name : names) {
    if (name != kMemoryProperty && std::ranges::count(all_properties(), name, &Property::name) == 0)
      throw Error("there is no property named " + name + "; `attnfuzz list` shows them");
  }
}

CaseSource::CaseSource(Contract contract, std::uint64_t seed, std::span<const std::string> only,
                       std::optional<RunScale> scale)
    : contract_(std::move(contract)),
      seed_(seed),
      scale_(std::move(scale).value_or(RunScale(Speed::slow, contract_->max_work))) {
  const auto is_named = [&](const char* name) { return std::ranges::count(only, name) > 0; };
  for (const Property& property : all_properties()) {
    const bool is_main = &property == &main_property(contract_.operation());
    const bool wanted = only.empty() || is_named(property.name) || (is_main && is_named(kMemoryProperty));
    if (!wanted || !property.applies(contract_)) continue;
    properties_.push_back(&property);
    if (is_main) main_ = &property;
  }
  // A contract that has not been probed yet can say which properties apply, but cannot generate a case.
  const bool is_known =
      !contract_->unstated.has(Probed::dtypes) && !contract_->unstated.has(Probed::features);
  if (main_ == nullptr || !is_known || scale_.like.has_value()) return;
  directed_ = directed_cases_for(contract_);
  sweep_length_ = sweep_length_for(contract_);
  if (auto rules = plan_rules_for(contract_, scale_))
    plan_ = std::make_shared<CoveringPlan>(*std::move(rules), seed);
}

std::vector<std::string> CaseSource::lacking(std::span<const std::string> names) const {
  std::vector<std::string> found;
  for (const std::string& name : names) {
    if (name != kMemoryProperty && std::ranges::count(properties_, name, &Property::name) == 0)
      found.push_back(name);
  }
  return found;
}

const Property* CaseSource::pick(Choices& choices, bool fuzzing) const {
  std::vector<const Property*> weighted;
  for (const Property* property : properties_)
    weighted.insert(weighted.end(), property->fuzzed || !fuzzing ? property->weight : 0, property);
  return choices.pick(weighted);
}

DrawnCase CaseSource::draw(Choices& choices, Size largest) const {
  const Property* property = pick(choices, true);
  return {property, property->draw(choices, contract_, largest)};
}

TurnPlace CaseSource::place_of(std::int64_t index) const {
  const std::int64_t turn = std::max<std::int64_t>(index - std::ssize(directed_), 0);
  return place_of_turn(contract_, scale_, turn, main_ != nullptr);
}

std::optional<std::int64_t> CaseSource::run_of(std::int64_t index) const {
  if (!contract_->compiles()) return std::nullopt;
  return std::min<std::int64_t>(index, std::ssize(directed_)) + place_of(index).configuration;
}

Combinations CaseSource::possible_in(std::int64_t cases) const {
  return plan_ ? plan_->possible_after(place_of(cases).planned_rows) : Combinations{};
}

Features CaseSource::awaited(std::int64_t first, std::int64_t step) const {
  if (scale_.like.has_value()) return {};
  // If the operation has no directed cases, any feature may still be waiting. If the choice of properties
  // left them out, the run needs at least as many cases as there would have been.
  if (directed_.empty())
    return main_ != nullptr || first < std::ssize(contract_->features.members()) ? contract_->features
                                                                                 : Features{};
  Features features;
  for (std::int64_t i = first; i < std::ssize(directed_); i += step)
    features = features | directed_[i].features;
  return features;
}

DrawnCase CaseSource::at(std::int64_t index) const {
  DrawnCase drawn = at_full_size(index);
  // A thin case would not have the model's heads.
  if (!thins_ || main_ == nullptr || scale_.like.has_value() || work_of(drawn.c) <= contract_->max_work)
    return drawn;
  RandomChoices choices(rc::Random({seed_, static_cast<std::uint64_t>(index), 1, 0}));
  std::optional<Case> thin = thin_case_for(contract_, choices);
  return thin ? DrawnCase{main_, *std::move(thin), true} : drawn;
}

DrawnCase CaseSource::at_full_size(std::int64_t index) const {
  if (index < std::ssize(directed_)) return {main_, directed_[index].c};
  RandomChoices choices(random_for(seed_, index));
  const std::int64_t turn = index - std::ssize(directed_);
  const bool is_first_round = turn < std::ssize(properties_);
  const auto draw_any = [&]() -> DrawnCase {
    const Property* property = is_first_round ? properties_[turn] : pick(choices, false);
    return {property, property->draw(choices, contract_, Size::medium)};
  };
  return case_for_turn(
      contract_, {seed_, turn, choices, scale_, plan_.get(), main_, is_first_round, draw_any, sweep_length_});
}

}  // namespace attnfuzz
