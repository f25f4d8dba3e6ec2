#include <algorithm>

#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

/// Returns copies of the contract, each with one of its restrictions on memory or scales lifted.
std::vector<Contract> loosened(const Contract& contract) {
  std::vector<Contract> found;
  const auto loosen = [&](bool Contract::* line, Features needs) {
    if (contract.*line || !contract.features.has_all(needs)) return;
    found.push_back(contract);
    found.back().*line = true;
    // Columns with a stride leave rows unaligned.
    if (line == &Contract::strided_columns) found.back().alignment = 1;
  };
  loosen(&Contract::any_unused_memory, {});
  loosen(&Contract::any_table_padding, {Feature::paged});
  loosen(&Contract::nonpositive_scale, {Feature::scale});
  loosen(&Contract::strided_columns, {Feature::strides});
  loosen(&Contract::strided_lse, {Feature::strides, Feature::lse});
  loosen(&Contract::strided_table, {Feature::strides, Feature::paged});
  if (contract.alignment > 4 && contract.has(Feature::strides)) {
    found.push_back(contract);
    found.back().alignment = 1;
  }
  return found;
}

Case draw_just_outside(Choices& choices, const Contract& contract, Size largest) {
  const Contract looser = choices.pick(loosened(contract));
  Case c;
  for (int attempt = 0; attempt < 64 && (c.calls.empty() || !violation(contract, c)); ++attempt) {
    c.calls = {draw_call(choices, looser, std::min(largest, Size::small))};
    // A call drawn from a model keeps its layouts and scale, which are inside the contract, so redraw them.
    if (choices.model != nullptr) draw_layouts(choices, looser, c.calls.front());
    if (choices.model != nullptr && looser.nonpositive_scale != contract.nonpositive_scale)
      c.calls.front().options.scale = choices.pick({0.0F, -0.125F});
  }
  return c;
}

}  // namespace

extern const Property kJustOutside{
    "just-outside",
    "a call just outside the contract is right or refused (fails a run only with --strict)",
    2,
    {},
    draw_just_outside,
    [](const Contract& contract) { return !loosened(contract).empty(); },
    /*fuzzed=*/false,
    /*leaves_contract=*/true};

}  // namespace attnfuzz::attention
