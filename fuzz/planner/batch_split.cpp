// Fuzzes the planner, and checks its plans against the rules for a correct split.
#include "fuzz/linked_subject.hpp"
#include "fuzz/planner/calls.hpp"
#include "fuzz/target.hpp"
#include "properties/planner/draw.hpp"
#include "subjects/adapter.hpp"

namespace attnfuzz::fuzz {
namespace {

/// Kind 0 is a planner::Case, and the other kinds are the planner_functions().
std::size_t draw_kind(Choices& choices) {
  return choices.one_in(4) ? 1 + choices.below(planner_functions().size()) : 0;
}

class BatchSplit final : public Target {
 public:
  std::vector<std::string> kinds() const override {
    std::vector<std::string> kinds{"split-case"};
    for (const PlannerFunction& function : planner_functions()) kinds.emplace_back(function.name);
    return kinds;
  }

  Execution run(std::string_view bytes) override {
    ByteChoices choices(bytes);
    const std::size_t kind = draw_kind(choices);
    if (kind == 0) return {kind, planner_.run(planner::draw_split(choices))};
    return {kind, checked(planner_functions()[kind - 1].draw(choices).complaint())};
  }

  Shown show(std::string_view bytes) const override {
    ByteChoices choices(bytes);
    const std::size_t kind = draw_kind(choices);
    if (kind == 0) return {.c = planner::draw_split(choices), .subject = planner_.name()};
    return {kind, planner_functions()[kind - 1].draw(choices).text};
  }

 private:
  LinkedSubject planner_{*subjects::planner()};
};

}  // namespace

std::unique_ptr<Target> batch_split() { return std::make_unique<BatchSplit>(); }

}  // namespace attnfuzz::fuzz
