// A property is a way to draw cases. Judging is the same for all of them: the harness checks every call
// against the oracle, and compares bits between calls where the contract claims it. So a saved case replays
// without its property.
#pragma once

#include <functional>

#include "oracle/method.hpp"
#include "problem/contract.hpp"
#include "properties/choices.hpp"
#include "properties/covering_plan.hpp"
#include "properties/run_scale.hpp"
#include "support/words.hpp"

namespace attnfuzz {

template <class Operation>
struct PropertyOf {
  using OwnContract = typename Operation::Contract;

  const char* name;
  const char* summary;
  int weight;      ///< Its share of a run's cases.
  Features needs;  ///< The property has no meaning for a contract that lacks any of these.
  typename Operation::Case (*draw)(Choices& choices, const OwnContract& contract, Size largest);
  /// Any further condition on the contract.
  bool (*applies)(const OwnContract& contract) = [](const OwnContract&) { return true; };
  bool fuzzed = true;  ///< This is false if its cases are too large for a fuzzer, or leave the contract.
  bool leaves_contract = false;
};

/// A property of any operation.
struct Property {
  template <class Operation>
  Property(const PropertyOf<Operation>& own)
      : case_key(Operation::kInfo.case_key),
        name(own.name),
        summary(own.summary),
        weight(own.weight),
        fuzzed(own.fuzzed),
        leaves_contract(own.leaves_contract),
        draw([own](Choices& choices, const Contract& contract, Size largest) -> Case {
          return own.draw(choices, contract.as<typename Operation::Contract>(), largest);
        }),
        applies([own](const Contract& contract) {
          const auto* body = std::get_if<typename Operation::Contract>(&contract.body);
          return body != nullptr && body->features.has_all(own.needs) && own.applies(*body);
        }) {}

  const char* case_key;  ///< This identifies its operation.
  const char* name;
  const char* summary;
  int weight;
  bool fuzzed;
  bool leaves_contract;
  std::function<Case(Choices&, const Contract&, Size)> draw;
  std::function<bool(const Contract&)> applies;
};

struct DrawnCase {
  const Property* property;
  Case c;
  bool is_thinned = false;  ///< It replaces a case that the device could not afford.
  bool is_large = false;    ///< It is a planned or a serving call.
};

/// A fixed case from the start of a run, and the features that it is there to exercise.
struct DirectedCase {
  Case c;
  Features features;
};

/// A position in a run after the directed cases. An operation may use some turns for cases of its own choice.
struct Turn {
  std::uint64_t seed;
  std::int64_t number;
  Choices& choices;
  const RunScale& scale;
  CoveringPlan* plan;    ///< It is null if the run has none.
  const Property* main;  ///< The operation's main property, or null if the run leaves it out.
  bool is_first_round;   ///< In the first round, each property has one turn.
  std::function<DrawnCase()> draw_any;
  std::int64_t sweep_length = 0;  ///< The operation's sweep_length() for the contract.
};

/// What a run knows of a turn without drawing its case.
struct TurnPlace {
  std::int64_t configuration =
      0;                          ///< For a subject that compiles, turns with one number share a compilation.
  std::int64_t planned_rows = 0;  ///< The rows of the covering plan that earlier turns have taken.
};

/// One way in which a failing case can be varied, to find where its fault begins and ends.
struct Dimension {
  enum class Kind {
    length,  ///< Failures may recur with the period of a tile.
    count,
    choice,  ///< The values have no order.
  };

  std::string name;
  Kind kind = Kind::count;
  std::int64_t value = 0;            ///< The failing case's own.
  std::vector<std::int64_t> others;  ///< The values to try before bisecting, with the most telling first.
  std::function<Case(std::int64_t)> at;
  /// Puts the text of one or more values into words, as in "8,192 keys".
  std::function<std::string(const std::string& values, bool is_one)> phrase;
  std::function<std::string(std::int64_t)> label = with_commas;
  /// Returns the nearest value that the contract allows.
  std::function<std::int64_t(std::int64_t)> nearest = [](std::int64_t wanted) { return wanted; };
};

/// A case that the search for a cause runs besides the failing one.
struct FurtherCase {
  Purpose purpose;
  Case c;
};
using CanRun = std::function<bool(const Case&)>;

/// Hashes of what is notable about a case. They guide a fuzzer where there is no code coverage.
using Traits = std::vector<std::uint64_t>;

}  // namespace attnfuzz
