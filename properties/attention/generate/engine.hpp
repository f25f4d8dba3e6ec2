// A model of a serving engine's bookkeeping. Each step that it executes is a call for a kernel.
#pragma once

#include <cstdint>
#include <vector>

#include "problem/attention/contract.hpp"
#include "properties/choices.hpp"

namespace attnfuzz::attention {

struct EngineAction {
  enum class Kind {
    admit,    ///< Adds a sequence with a prompt of `amount` tokens.
    chunk,    ///< Schedules up to `amount` tokens of a prompt.
    draft,    ///< Schedules a decode with `amount` - 1 draft tokens.
    execute,  ///< Runs all that is scheduled.
    accept,   ///< Keeps up to `amount` of the tokens last verified, and rolls the others back.
    fork,     ///< Adds a sequence that shares another's prefix pages and has `amount` more tokens.
    free,
  };
  Kind kind = Kind::admit;
  int sequence = 0;
  int amount = 1;
};
constexpr auto names(EngineAction::Kind) {
  return std::array{"admit", "chunk", "draft", "execute", "accept", "fork", "free"};
}

class Engine {
 public:
  /// Draws the model's heads, options, page size and layouts. The contract needs causal masks and shared
  /// pages.
  Engine(Choices& choices, const Contract& contract);

  bool allows(const EngineAction& action) const;
  /// Draws an action that is allowed.
  EngineAction draw_action(Choices& choices) const;
  void apply(const EngineAction& action);

  /// The call that `execute` would make now.
  Call next_call() const;

 private:
  struct Sequence {
    Request request;  ///< `kv_len` counts the scheduled tokens, which are `q_len`.
    int prompt = 0;
    int unsettled = 0;  ///< Verified tokens that are not yet accepted or rolled back.
  };

  const Sequence* find(int id) const;
  int tokens_for(const EngineAction& action, const Sequence& sequence) const;
  int forkable_pages(const Sequence& parent) const;
  void fork(const Sequence& parent, int more_prompt);
  void resize(Sequence& sequence, int kv_len);

  Contract contract_;
  Call model_;
  std::vector<Sequence> sequences_;
  std::vector<int> users_;                ///< The reference count of each page.
  std::vector<std::int32_t> free_pages_;  ///< The last freed is the first reused.
  int next_id_ = 0;
};

}  // namespace attnfuzz::attention
