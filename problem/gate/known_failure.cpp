#include "problem/gate/known_failure.hpp"

#include <algorithm>

#include "problem/attention/features_used.hpp"

namespace attnfuzz {
namespace {

std::optional<std::int64_t> value_of(Quantity quantity, const Call& call, const Request* request) {
  const auto& paging = call.placement.paging;
  switch (quantity) {
    case Quantity::q_len: return request != nullptr ? std::optional(request->q_len) : std::nullopt;
    case Quantity::kv_len: return request != nullptr ? std::optional(request->kv_len) : std::nullopt;
    case Quantity::batch: return std::ssize(call.requests);
    case Quantity::q_heads: return call.heads.q;
    case Quantity::kv_heads: return call.heads.kv;
    case Quantity::group: return call.heads.group();
    case Quantity::head_dim: return call.heads.qk_size;
    case Quantity::page_size: return paging ? std::optional(paging->page_size) : std::nullopt;
    case Quantity::splits: break;
  }
  return call.placement.splits;
}

std::optional<std::int64_t> value_of(Quantity quantity, const MergeCase& merge) {
  if (quantity == Quantity::q_len) return merge.tokens;
  if (quantity == Quantity::q_heads) return merge.heads;
  return quantity == Quantity::head_dim ? std::optional(merge.head_dim) : std::nullopt;
}

/// One name, or a list of them.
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
  field.expect_keys({"features", "without", "dtype", "q_len", "kv_len", "batch", "q_heads", "kv_heads",
                     "group", "head_dim", "page_size", "splits"});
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

bool Condition::holds_for(const Call& call) const {
  const auto holds_with = [&](const Request* request) {
    return std::all_of(quantities.begin(), quantities.end(), [&](const auto& part) {
      const auto value = value_of(part.first, call, request);
      return value && part.second.has(*value);
    });
  };
  if (!fits(features_used(call)) || !(dtypes.empty() || dtypes.has(call.dtype))) return false;
  return holds_with(nullptr) || std::any_of(call.requests.begin(), call.requests.end(),
                                            [&](const Request& r) { return holds_with(&r); });
}

bool Condition::holds_for(const Case& c) const {
  if (const auto& merge = c.merge) {
    const auto holds = [&](const auto& part) {
      const auto value = value_of(part.first, *merge);
      return value && part.second.has(*value);
    };
    return fits(features_used(c)) && (dtypes.empty() || dtypes.has(merge->dtype)) &&
           std::all_of(quantities.begin(), quantities.end(), holds);
  }
  if (c.split) return fits(features_used(c)) && dtypes.empty() && quantities.empty();
  return std::any_of(c.calls.begin(), c.calls.end(), [&](const Call& call) { return holds_for(call); });
}

bool KnownFailure::excuses(const Case& c, const Failure& failure) const {
  // A fault that breaks the bound in one case shows as an excess error in a longer one.
  const bool milder = failure.fault == Fault::excess_error && faults.has(Fault::wrong_output);
  if (!faults.empty() && !faults.has(failure.fault) && !milder) return false;
  if (c.split || c.merge) return when.holds_for(c);
  // A sanitizer's report does not say which call it is about.
  if (failure.fault != Fault::bits_differ && failure.fault != Fault::sanitizer)
    return when.holds_for(c.calls.at(failure.call));
  return std::all_of(c.calls.begin(), c.calls.end(), [&](const Call& call) { return when.holds_for(call); });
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
