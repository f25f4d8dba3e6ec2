// Dispatches the functions on any case or contract to those of its operation.
#include <fmt/format.h>

#include <algorithm>

#include "problem/contract.hpp"
#include "support/error.hpp"
#include "support/members.hpp"
#include "support/text_file.hpp"

namespace attnfuzz {
namespace {

/// What this layer needs from an operation.
template <class Operation>
concept HasProblem = requires(Members& m, Exactly<typename Operation::Case> c,
                              Exactly<typename Operation::Contract> contract) {
  members(m, c);
  validate(c);
  features_used(c);
  work_of(c);
  sizes_of(c);
  describe(c);
  members(m, contract);
  violation(contract, c);
  exclusions_of(contract, contract);
};
static_assert([]<class... Operation>(OperationList<Operation...>) {
  return (HasProblem<Operation> && ...);
}(Operations{}));

template <class Body>
concept HasCalls = requires(Body body) { body.calls; };

/// The const_cast is for writing, which changes no member. Reading passes a body that is not const.
template <class Variant>
Members::List members_of(const Variant& body) {
  return [&body](Members& m) { std::visit([&](auto& own) { members(m, own); }, const_cast<Variant&>(body)); };
}

void validate_any(const Case& c) {
  std::visit([](const auto& body) { validate(body); }, c.body);
}

void check_header(const Field& root) {
  const auto format = root.is_object() ? root.find("format") : std::nullopt;
  if (!format || format->as<std::string>() != kCaseFormat)
    root.refuse(fmt::format(R"(is not a case: it must be an object with "format": "{}")", kCaseFormat));
  if (const Field version = root.at("version"); version.integer(1, INT_MAX) > kCaseVersion)
    version.refuse(fmt::format("is {}, but this release reads up to {}; upgrade attnfuzz", version.as<int>(),
                               kCaseVersion));
}

Features listed(const Field& root, const char* key) {
  Features features;
  root.read(key, features);
  return features;
}

Json case_json(const Case& c) {
  Json json{{"format", kCaseFormat}, {"version", kCaseVersion}};
  if (!c.note.empty()) json["note"] = c.note;
  Json members = Members::write(members_of(c.body));
  for (auto member = members.begin(); member != members.end(); ++member)
    json[member.key()] = std::move(*member);
  return json;
}

}  // namespace

Case parse_case(std::string_view bytes) {
  const auto document = parse_json(bytes);
  const Field root(*document, "");
  check_header(root);
  Case c;
  std::vector<std::string_view> keys{"format", "version", "note"};
  std::vector<const char*> found;
  Operations::for_each([&]<class Operation>(Operation) {
    keys.emplace_back(Operation::kInfo.case_key);
    if (!root.find(keys.back())) return;
    found.push_back(Operation::kInfo.case_key);
    c = typename Operation::Case{};
  });
  if (found.size() > 1)
    root.at(found[1]).refuse(fmt::format("a case has either {} or {}, not both", found[0], found[1]));
  std::erase(keys, c.operation().case_key);  // The operation lists its own key.
  Members::read(root, members_of(c.body), keys);
  root.at(c.operation().case_key);  // This throws if the file holds no case at all.
  root.read("note", c.note);
  validate_any(c);
  return c;
}

Case load_case(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  try {
    return parse_case(bytes);
  } catch (const Error& error) {
    refuse(path.string(), error.what());
  }
}

std::string case_text(const Case& c) { return pretty(case_json(c)); }

std::string compact_case_text(const Case& c) {
  return case_json(c).dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool is_valid(const Case& c) {
  return succeeds([&] { validate_any(c); });
}

Features features_used(const Case& c) {
  return std::visit([](const auto& body) { return features_used(body); }, c.body);
}

std::int64_t work_of(const Case& c) {
  return std::visit([](const auto& body) { return work_of(body); }, c.body);
}

std::vector<CallSizes> sizes_of(const Case& c) {
  return std::visit([](const auto& body) { return sizes_of(body); }, c.body);
}

std::vector<std::string> describe(const Case& c) {
  return std::visit([](const auto& body) { return describe(body); }, c.body);
}

Case call_alone(const Case& c, int index) {
  return std::visit(
      [&]<class Body>(const Body& body) -> Case {
        if constexpr (HasCalls<Body>) return Body{{body.calls.at(index)}};
        return body;
      },
      c.body);
}

std::optional<Case> joined(std::span<const Case> cases) {
  return std::visit(
      [&]<class Body>(const Body&) -> std::optional<Case> {
        if constexpr (HasCalls<Body>) {
          Body all;
          for (const Case& c : cases) std::ranges::copy(c.as<Body>().calls, std::back_inserter(all.calls));
          return all;
        }
        return std::nullopt;
      },
      cases.back().body);
}

std::vector<Configuration> configurations_of(const Case& c) {
  std::vector<Configuration> all;
  std::visit(
      [&]<class Body>(const Body& body) {
        if constexpr (requires { configurations_in(body); }) all = configurations_in(body);
      },
      c.body);
  return all;
}

Contract parse_contract(std::string_view bytes) {
  const auto document = parse_json(bytes);
  const Field root(*document, "");
  const Features claimed = listed(root, "features");
  Contract contract;
  Operations::for_each([&]<class Operation>(Operation) {
    if (const auto marker = Operation::kInfo.marker;
        marker && (claimed.has(*marker) || root.find(name_of(*marker))))
      contract = typename Operation::Contract{};
  });
  const Features foreign = (claimed | listed(root, "without")) - contract.operation().features;
  for (const OperationInfo& other : Operations::kInfos) {
    if (const Features stray = foreign & other.features; !stray.empty() && !contract.operation().marker)
      root.refuse(fmt::format("only a subject with the feature {1} can have or lack {0}", stray.text(),
                              name_of(*other.marker)));
  }
  if (!foreign.empty())
    root.refuse(
        fmt::format("the contract of {1} cannot list {0}", foreign.text(), contract.operation().subject));
  Members::read(root, members_of(contract.body));
  return contract;
}

std::string contract_text(const Contract& contract, bool with_defaults) {
  return pretty(Members::write(members_of(contract.body), with_defaults));
}

std::string amended_contract(std::string_view base, std::string_view changes) {
  const auto old_document = parse_json(base);
  const auto new_document = parse_json(changes);
  const Field new_root(*new_document, "");
  if (!new_root.is_object()) new_root.refuse("must be an object");
  const Field old_root(*old_document, "");
  nlohmann::json joined = *old_document;
  for (const auto& [key, value] : new_document->items()) {
    if (!value.is_null()) joined[key] = value;
  }
  if (new_root.find("form") && !new_root.find("guess") && joined.contains("guess")) {
    auto& guesses = joined["guess"].get_ref<nlohmann::json::array_t&>();
    std::erase(guesses, "form");
  }
  const Features dropped = listed(new_root, "without");
  const Features claimed = listed(new_root, "features") | listed(new_root, "always");
  const Features without = dropped | (listed(old_root, "without") - claimed);
  if (joined.contains("features") && !new_root.find("features"))
    joined["features"] = json_of(listed({joined, ""}, "features") - dropped);
  // Attention needs K and V in one of its two forms.
  if (const Features own = listed({joined, ""}, "features");
      joined.contains("features") && !own.has(Feature::paged) && (own & kOnlyInDelta).empty()) {
    if (without.has(Feature::packed) && !dropped.has(Feature::paged)) {
      joined["features"].push_back("paged");
    } else if (!new_root.find("page_sizes")) {
      joined.erase("page_sizes");
    }
  }
  joined["without"] = json_of(without);
  const Features always = listed(new_root, "always") | (listed(old_root, "always") - dropped);
  if (!always.empty() || joined.contains("always")) joined["always"] = json_of(always);
  return joined.dump();
}

Violation violation(const Contract& contract, const Case& c) {
  if (contract.body.index() != c.body.index()) {
    const bool needs_flag = c.operation().marker == Feature::backward && !contract.operation().marker;
    return fmt::format("the case is for {}, and the subject is {}{}", c.operation().subject,
                       contract.operation().subject, needs_flag ? "; add --backward" : "");
  }
  return visit_both(c, contract, [](const auto& body, const auto& own) { return violation(own, body); });
}

Exclusions exclusions_of(const Contract& stated, const Contract& found) {
  return std::visit([&]<class Own>(const Own& own) { return exclusions_of(own, found.as<Own>()); },
                    stated.body);
}

}  // namespace attnfuzz
