// Cases as RapidCheck generators.
#pragma once

#include <rapidcheck/Gen.h>
#include <rapidcheck/Random.h>

#include <cstdint>
#include <functional>

#include "problem/case.hpp"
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

/// Draws with `draw`, and shrinks with simplifications(), to valid cases only. It ignores RapidCheck's size.
rc::Gen<Case> case_gen(std::function<Case(Choices&)> draw, const Contract& contract);

/// For RapidCheck's reports.
void showValue(const Case& c, std::ostream& stream);

}  // namespace attnfuzz
