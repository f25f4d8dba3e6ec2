// A model of a serving engine that keeps its requests' states in a pool of slots.
#pragma once

#include "properties/delta/draw.hpp"

namespace attnfuzz::delta {

struct EngineAction {
  enum class Kind {
    admit,    ///< Adds a request with a prompt of `amount` tokens. It gets the slots that were freed last.
    chunk,    ///< Schedules up to `amount` tokens of a prompt.
    decode,   ///< Schedules one token.
    draft,    ///< Schedules up to `amount` tokens, of which some may be rejected.
    execute,  ///< Runs all that is scheduled.
    accept,   ///< Keeps up to `amount` tokens of a draft, and rolls the others back.
    free,
  };
  Kind kind = Kind::admit;
  int request = 0;
  int amount = 1;
};
constexpr auto names(EngineAction::Kind) {
  return std::array{"admit", "chunk", "decode", "draft", "execute", "accept", "free"};
}

/// If the subject has no pool, the harness keeps the states for it, and there are no drafts.
class Engine {
 public:
  /// The contract must have initial and final states.
  Engine(Choices& choices, const Contract& contract, Size largest);

  bool allows(const EngineAction& action) const;
  /// Draws an action that is allowed.
  EngineAction draw_action(Choices& choices) const;
  void apply(const EngineAction& action);

  /// The calls that `execute` would make now: the prompts' chunks first, and then the decodes and drafts.
  std::vector<Call> next_calls() const;

 private:
  struct Request {
    int id = 0;
    int prompt = 0;
    std::vector<int> slots;
    int column = 0;  ///< Its state is in this one of its slots.
    int done = 0;    ///< The tokens that this state has seen.
    int scheduled = 0;
    int unsettled = 0;  ///< Verified tokens that are not yet accepted or rolled back.
  };

  const Request* find(int id) const;
  /// Whether the request's next call stores a state after each token.
  bool stores_each_token(const Request& request) const;
  void add_to(std::vector<Call>& calls, const Request& request) const;
  void settle(Request& request, int tokens) const;

  Contract contract_;
  Call model_;
  int longest_chunk_;
  std::vector<Request> requests_;
  std::vector<int> free_slots_;
  int next_id_ = 0;
};

}  // namespace attnfuzz::delta
