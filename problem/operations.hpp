// The list of operations. Adding one here makes the compiler ask for its functions in every layer.
#pragma once

#include <variant>

#include "problem/attention/contract.hpp"
#include "problem/backward/contract.hpp"
#include "problem/delta/contract.hpp"
#include "problem/merge/case.hpp"
#include "problem/planner/case.hpp"

namespace attnfuzz {

template <class Operation>
struct ContractFor {
  static typename Operation::Contract contract_for(const typename Operation::Case*);
};

template <class... Operation>
struct OperationList : ContractFor<Operation>... {
  using ContractFor<Operation>::contract_for...;
  using Case = std::variant<typename Operation::Case...>;
  using Contract = std::variant<typename Operation::Contract...>;
  static constexpr std::array kInfos{Operation::kInfo...};

  template <class Visit>
  static void for_each(Visit visit) {
    (visit(Operation{}), ...);
  }
};

using Operations = OperationList<attention::Operation, merge::Operation, planner::Operation,
                                 backward::Operation, delta::Operation>;

/// Holds the case, or the contract, of any one operation.
template <class Variant>
struct OfAnyOperation {
  Variant body;

  const OperationInfo& operation() const { return Operations::kInfos[body.index()]; }
  template <class T>
  const T& as() const {
    return std::get<T>(body);
  }
  template <class T>
  T& as() {
    return std::get<T>(body);
  }
  bool operator==(const OfAnyOperation&) const = default;
};

/// Converts only to T. A concept uses it so that the overloads for any operation's Case cannot satisfy it.
template <class T>
struct Exactly {
  operator T&() const;
};

}  // namespace attnfuzz
