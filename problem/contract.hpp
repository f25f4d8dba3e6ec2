// What a subject of any operation promises to handle. docs/reference/contract.md describes the file.
#pragma once

#include "problem/case.hpp"

namespace attnfuzz {

struct Contract : OfAnyOperation<Operations::Contract> {
  Contract() = default;
  template <std::derived_from<BasicContract> Body>
  Contract(Body own) : OfAnyOperation{std::move(own)} {}

  // These reach the part that every operation has.
  const BasicContract& operator*() const {
    return *std::visit([](const BasicContract& basic) { return &basic; }, body);
  }
  const BasicContract* operator->() const { return &**this; }
  BasicContract* operator->() { return const_cast<BasicContract*>(&**this); }
};

/// Calls `visit` with the operation's own case and contract. If the contract is another operation's, a
/// default one takes its place.
template <class AnyCase, class Visit>
auto visit_both(AnyCase& c, const Contract& contract, Visit visit) {
  return std::visit(
      [&]<class Body>(Body& body) {
        using Own = decltype(Operations::contract_for(static_cast<const Body*>(nullptr)));
        const Own* own = std::get_if<Own>(&contract.body);
        return own != nullptr ? visit(body, *own) : visit(body, Own{});
      },
      c.body);
}

/// Throws an Error that names the field.
Contract parse_contract(std::string_view bytes);
/// Leaves out whatever has its default value, unless `with_defaults` is set.
std::string contract_text(const Contract& contract, bool with_defaults = false);
/// Returns the contract `base` with each key of `changes` overriding its own. The base's lists "always" and
/// "without" stay in force unless `changes` contradicts them.
std::string amended_contract(std::string_view base, std::string_view changes);

/// The case must be valid.
Violation violation(const Contract& contract, const Case& c);
/// What a run under the contract `found` leaves out. `stated` is that contract as it was before probing.
Exclusions exclusions_of(const Contract& stated, const Contract& found);

}  // namespace attnfuzz
