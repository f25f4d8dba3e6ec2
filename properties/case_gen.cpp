#include "properties/case_gen.hpp"

#include <rapidcheck/gen/Transform.h>
#include <rapidcheck/seq/Create.h>
#include <rapidcheck/seq/Transform.h>
#include <rapidcheck/shrinkable/Create.h>

#include <memory>

#include "properties/operations.hpp"

namespace attnfuzz {
namespace {

rc::Seq<Case> shrinks_of(const Case& c, const Contract& contract) {
  const auto original = std::make_shared<const Case>(c);
  const bool inside = !violation(contract, c);
  const bool near = inside || is_at_most_just_outside(contract, c);
  // Shrinking must not add rows without keys, because such a case is shorter but no simpler.
  const bool keyless = features_used(c).has(Feature::rows_without_keys);
  return rc::seq::mapMaybe(
      rc::seq::fromContainer(simplifications(c, contract)), [=](const CaseEdit& edit) -> rc::Maybe<Case> {
        Case edited = *original;
        edit(edited);
        if (edited == *original || !is_valid(edited) || (inside && violation(contract, edited)))
          return rc::Nothing;
        if (near && !inside && !is_at_most_just_outside(contract, edited)) return rc::Nothing;
        if (!keyless && features_used(edited).has(Feature::rows_without_keys)) return rc::Nothing;
        return edited;
      });
}

}  // namespace

std::int64_t configuration_number(std::int64_t turn, const BasicContract& contract) {
  std::int64_t run = contract.cases_per_configuration;
  constexpr std::int64_t kRunsOfALength = 32;
  std::int64_t before = 0;
  for (int doublings = 0; doublings < 4 && turn >= kRunsOfALength * run; ++doublings, run *= 2) {
    turn -= kRunsOfALength * run;
    before += kRunsOfALength;
  }
  return before + turn / run;
}

rc::Gen<Case> case_gen(std::function<Case(Choices&)> draw, const Contract& contract) {
  rc::Gen<Case> drawn = [draw = std::move(draw)](const rc::Random& random, int /*size*/) {
    RandomChoices choices(random);
    return rc::shrinkable::just(draw(choices));
  };
  return rc::gen::shrink(std::move(drawn), [contract](const Case& c) { return shrinks_of(c, contract); });
}

void showValue(const Case& c, std::ostream& stream) { stream << case_text(c); }

}  // namespace attnfuzz
