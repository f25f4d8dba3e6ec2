#include "properties/case_gen.hpp"

#include <rapidcheck/gen/Transform.h>
#include <rapidcheck/seq/Create.h>
#include <rapidcheck/seq/Transform.h>
#include <rapidcheck/shrinkable/Create.h>

#include <memory>

#include "driver/suite/out_of_contract.hpp"
#include "problem/attention/features_used.hpp"
#include "problem/attention/validate.hpp"
#include "problem/case_file.hpp"
#include "properties/attention/shrink/simpler.hpp"

namespace attnfuzz {
namespace {

rc::Seq<Case> simpler_cases(const Case& c, const Contract& contract) {
  const auto original = std::make_shared<const Case>(c);
  const bool inside = !violation(contract, c);
  const bool near = inside || is_at_most_just_outside(contract, c);
  // Fewer keys than rows is shorter, but no simpler.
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

rc::Gen<Case> case_gen(std::function<Case(Choices&)> draw, const Contract& contract) {
  rc::Gen<Case> drawn = [draw = std::move(draw)](const rc::Random& random, int /*size*/) {
    RandomChoices choices(random);
    return rc::shrinkable::just(draw(choices));
  };
  return rc::gen::shrink(std::move(drawn), [contract](const Case& c) { return simpler_cases(c, contract); });
}

void showValue(const Case& c, std::ostream& stream) { stream << case_text(c); }

}  // namespace attnfuzz
