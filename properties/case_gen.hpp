// Cases as RapidCheck generators.
#pragma once

#include <rapidcheck/Gen.h>
#include <rapidcheck/Random.h>

#include <cstdint>
#include <functional>

#include "problem/contract.hpp"
#include "properties/choices.hpp"

namespace attnfuzz {

class RandomChoices final : public Choices {
 public:
  explicit RandomChoices(const rc::Random& random) : random_(random) {}
  std::uint64_t below(std::uint64_t bound) override { return random_.next() % bound; }

 private:
  rc::Random random_;
};

/// The randomness of case `index` of a seed, which needs none of the cases before it.
inline rc::Random random_for(std::uint64_t seed, std::uint64_t index) {
  return {rc::Random::Key{seed, index, 0, 0}};
}

/// Returns the number of a turn's configuration, for a subject that compiles. At first each configuration
/// gets cases_per_configuration turns, so that a short run covers many features. After every 32
/// configurations that count doubles, up to 16 times its starting value.
std::int64_t configuration_number(std::int64_t turn, const BasicContract& contract);

/// Draws with `draw`, and shrinks with simplifications(), to valid cases only. It ignores RapidCheck's size.
rc::Gen<Case> case_gen(std::function<Case(Choices&)> draw, const Contract& contract);

/// RapidCheck prints a failing case through this.
void showValue(const Case& c, std::ostream& stream);

}  // namespace attnfuzz
