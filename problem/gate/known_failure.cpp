#include "problem/gate/known_failure.hpp"

#include <algorithm>
#include <ranges>

namespace attnfuzz {
namespace {

auto call_indices(const Case& c) { return std::views::iota(0, static_cast<int>(sizes_of(c).size())); }

/// Reads one name or a list of names.
template <NamedEnum E>
EnumSet<E> read_set(const Field& parent, const char* key) {
  const auto field = parent.find(key);
  if (!field) return {};
  if (!field->is_array()) return {field->as<E>()};
  if (field->size() == 0) field->refuse("must not be an empty list");
  return field->as<EnumSet<E>>();
}

Numbers read_numbers(const Field& field) {
  Numbers numbers;
  if (field.is_object()) {
    field.expect_keys({"min", "max"});
    if (!field.find("min") && !field.find("max")) field.refuse("needs min or max");
    field.read("min", numbers.min);
    field.read("max", numbers.max);
    if (numbers.min > numbers.max) field.refuse("min is above max");
    return numbers;
  }
  numbers.listed =
      field.is_array() ? field.as<std::vector<std::int64_t>>() : std::vector{field.as<std::int64_t>()};
  if (numbers.listed.empty()) field.refuse("must not be an empty list");
  return numbers;
}

Condition read_condition(const Field& field) {
  std::vector<std::string_view> keys{"features", "without", "dtype"};
  for (const Quantity quantity : every<Quantity>()) keys.push_back(name_of(quantity));
  field.expect_keys(keys);
  Condition condition{read_set<Feature>(field, "features"), read_set<Feature>(field, "without"),
                      read_set<Dtype>(field, "dtype")};
  for (const Quantity quantity : every<Quantity>()) {
    if (const auto numbers = field.find(name_of(quantity)))
      condition.quantities.emplace_back(quantity, read_numbers(*numbers));
  }
  if ((condition.features | condition.without).empty() && condition.dtypes.empty() &&
      condition.quantities.empty()) {
    field.refuse("is empty, and would excuse every failure");
  }
  return condition;
}

}  // namespace

bool Numbers::has(std::int64_t number) const {
  return listed.empty() ? number >= min && number <= max
                        : std::find(listed.begin(), listed.end(), number) != listed.end();
}

bool Condition::holds_for(const Case& c, int call) const {
  const Case alone = call_alone(c, call);
  const Features used = features_used(alone);
  CallSizes sizes = sizes_of(alone).front();
  if (!used.has_all(features) || !(used & without).empty()) return false;
  if (!dtypes.empty() && !(sizes.dtype && dtypes.has(*sizes.dtype))) return false;
  const auto holds = [&] {
    return std::ranges::all_of(quantities, [&](const auto& part) {
      const auto value = sizes.quantities.find(part.first);
      return value != sizes.quantities.end() && part.second.has(value->second);
    });
  };
  return holds() || std::ranges::any_of(sizes.lengths, [&](const CallSizes::Lengths& lengths) {
           sizes.quantities[Quantity::q_len] = lengths.q;
           if (lengths.kv) sizes.quantities[Quantity::kv_len] = *lengths.kv;
           return holds();
         });
}

bool Condition::holds_for(const Case& c) const {
  return std::ranges::any_of(call_indices(c), [&](int call) { return holds_for(c, call); });
}

bool KnownFailure::excuses(const Case& c, const Failure& failure) const {
  const auto is_listed = [&](Fault listed) { return covers(listed, failure.fault); };
  if (!faults.empty() && std::ranges::none_of(faults.members(), is_listed)) return false;
  // A sanitizer's report does not say which call it is about.
  if (failure.fault != Fault::bits_differ && failure.fault != Fault::sanitizer)
    return when.holds_for(c, failure.call);
  return std::ranges::all_of(call_indices(c), [&](int call) { return when.holds_for(c, call); });
}

KnownFailure read_known_failure(const Field& field) {
  field.expect_keys({"subject", "reason", "fault", "when"});
  KnownFailure known{.reason = field.at("reason").as<std::string>(),
                     .faults = read_set<Fault>(field, "fault"),
                     .when = read_condition(field.at("when"))};
  field.read("subject", known.subject);
  if (known.reason.find_first_not_of(" \t\r\n") == std::string::npos)
    field.at("reason").refuse("must say why the failure is accepted");
  return known;
}

}  // namespace attnfuzz
