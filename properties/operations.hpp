// Generates and simplifies the cases of any operation, by dispatching to properties/<operation>/.
#pragma once

#include "harness/worker/worker.hpp"
#include "properties/probing.hpp"
#include "properties/property.hpp"

namespace attnfuzz {

/// The properties of each operation in turn. An operation's first one is its main property.
const std::vector<Property>& all_properties();
const Property& main_property(const OperationInfo& operation);
/// Every case checks this property, so it draws none of its own.
inline constexpr const char* kMemoryProperty = "leaves-memory-alone";
inline constexpr const char* kMemorySummary = "inputs, and the gaps in and around outputs, are untouched";

/// How large the cases for this worker's subject may be.
RunScale scale_for(const Worker& worker);

std::vector<DirectedCase> directed_cases_for(const Contract& contract);
DrawnCase case_for_turn(const Contract& contract, const Turn& turn);
TurnPlace place_of_turn(const Contract& contract, const RunScale& scale, std::int64_t turn, bool has_main);
/// The number of special cases that a run goes through once each.
std::int64_t sweep_length_for(const Contract& contract);
/// Returns nothing if the operation does not plan its coverage.
std::optional<PlanRules> plan_rules_for(const Contract& contract, const RunScale& scale);

/// A model whose shapes a run is limited to.
struct LikeModel {
  std::any shapes;  ///< For RunScale::like.
  std::string description;
};
/// Reads a Hugging Face configuration. Throws an Error if it is not one, or if the contract allows none of
/// the model's attention layers. Before probing, `contract` is null, and only the text is checked.
LikeModel model_like(std::string_view config, const Contract* contract);

/// A long case that a slow device can afford, if the operation has such cases.
std::optional<Case> thin_case_for(const Contract& contract, Choices& choices);

using CaseEdit = std::function<void(Case&)>;
/// The steps of the shrinker, with the largest simplifications first. An edit may leave the case unchanged,
/// invalid or outside the contract, and the caller skips those.
std::vector<CaseEdit> simplifications(const Case& c, const Contract& contract);
/// Changes as little else as it can. The result may be invalid, or may still use the feature.
Case without_feature(Case c, Feature feature, const Contract& contract);
/// Returns more cases, which tell apart the causes that all fit the failing call of a small case.
std::vector<FurtherCase> further_cases_for(const Case& c, int call, const Contract& contract,
                                           const CanRun& can_run);

/// The dimensions of one call along which a failing case is varied.
std::vector<Dimension> dimensions_for(const Case& c, int call, const Contract& contract);
/// The same case with other values, each of which makes some kind of fault stand out.
std::vector<Case> revealing_values_for(const Case& c, int call);
/// The same case with the same kind of values, drawn from another seed.
Case reseeded(Case c, int step);

/// The case's features, without those that every case of the contract has and that so explain no fault.
Features needs_of(const Case& c, const Contract& contract);
/// Whether the case would be inside the contract if all its lines about memory and scales were loosened.
bool is_at_most_just_outside(const Contract& contract, const Case& c);
/// Returns the key of the optional claim that allowed this case to be generated, or null.
const char* claim_behind(const Case& c);
Traits traits_of(const Case& c, Features exercised);

/// Fills in what the subject's contract leaves unstated, by trying which small calls it refuses. Whatever it
/// does not refuse counts as supported, even if the answer is wrong. Throws an Error if the subject refuses
/// everything, refuses a call only sometimes, gives an error that may be a refusal, or takes its axes in
/// another order than its signature suggests.
///
Contract probe_contract(const Subject& subject, const WorkerSettings& settings,
                        ProbingNotes* notes = nullptr);

}  // namespace attnfuzz
