// An outline holds the sizes of a large call as a few numbers, so that it can be fitted to a budget before
// any request or page exists.
#pragma once

#include "problem/attention/contract.hpp"
#include "properties/choices.hpp"
#include "properties/run_scale.hpp"

namespace attnfuzz::attention {

struct Outline {
  struct Amount {
    int value = 1;
    int floor = 1;  ///< Fitting lowers the value only this far.
  };

  /// The call has these features, and as few others as it can. It is paged exactly if they say so.
  Features features;
  Dtype dtype = Dtype::bf16;
  int qk_size = 64;
  int v_size = 64;
  int page_size = 16;
  bool has_large_pool = false;  ///< Some page id needs more than 16 bits.
  Amount kv_heads;
  Amount group;
  Amount batch;
  // The lengths of the leading request. No other request has more rows or keys.
  Amount rows;
  Amount keys;
  bool is_prompt = false;  ///< It has as many rows as keys.
  bool is_mixed = false;   ///< The other requests may be in other phases.
};

/// Adds the features that the contract or the given ones require.
Features with_required(const Contract& contract, Features features);
/// Whether one call inside the contract could have all these features, which must include the required ones.
bool go_together(const Contract& contract, Features features);
/// Adds `more` and what it requires, unless the result would not go together.
void add_if_allowed(const Contract& contract, Features more, Features& features);

/// Whether the call would be within the budget, the contract's limits and those of a case file.
bool is_affordable(const Contract& contract, const Budget& budget, const Outline& outline);
/// Lowers random amounts towards their floors until the outline is affordable. Returns whether it is.
bool fit_to_budget(Choices& choices, const Contract& contract, const Budget& budget, Outline& outline);

/// Draws a number whose logarithm is about uniform, and which is often next to a multiple of a tile.
int draw_log_uniform(Choices& choices, int low, int high);

/// Sets a call's options. The contract has only the outline's features, and the call has its requests.
using OptionsStep = std::function<void(const Contract&, Call&)>;
/// What a compiler may specialise on is drawn from `shared`.
Call draw_from_outline(Choices& shared, Choices& choices, const Contract& contract, const Budget& budget,
                       const Outline& outline, const OptionsStep& set_options);

}  // namespace attnfuzz::attention
