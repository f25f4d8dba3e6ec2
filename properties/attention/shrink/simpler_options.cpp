#include "properties/attention/shrink/simpler_options.hpp"

#include <algorithm>

#include "problem/attention/option_features.hpp"
#include "properties/attention/shrink/simpler_sizes.hpp"

namespace attnfuzz::attention {

void simpler_options(const Call& call, const Contract& contract, Edits& edits) {
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const auto member = option.member;
    // Removing a feature turns off the options that refine it too, as a right window refines a window.
    if (!features_of_options([&](const OptionInfo& other) {
           return other.refines == std::string_view(option.feature);
         }).empty())
      edits.emplace_back([member, off = option.off()](Call& c) { c.options.*member = off; });
    if constexpr (std::is_same_v<T, int>) {
      for (const int less : smaller(call.options.*member, option.least))
        edits.emplace_back([=](Call& c) { c.options.*member = std::min(c.options.*member, less); });
    } else if constexpr (std::is_same_v<T, float>) {
      edits.emplace_back([=](Call& c) { c.options.*member = c.options.*member > 0 ? 1 : 0; });
    } else if constexpr (Option<T, Slot>::kIsPerHead) {
      edits.emplace_back([=](Call& c) { std::ranges::fill(c.options.*member, 1.0F); });
    }
  });
  for (const int splits : smaller(call.placement.splits, 1)) {
    edits.emplace_back([=](Call& c) { c.placement.splits = std::min(c.placement.splits, splits); });
  }
  edits.emplace_back([](Call& c) { std::fill(c.slopes.begin(), c.slopes.end(), 0.5F); });
  if (contract.dtypes.has(Dtype::bf16)) edits.emplace_back([](Call& c) { c.dtype = Dtype::bf16; });
}

void simpler_fp8(const Call& call, Edits& edits) {
  if (!call.fp8) return;
  edits.emplace_back([](Call& c) {
    if (c.fp8) c.fp8->dtype = Dtype::e4m3;
  });
  for (const auto member : kDescales) {
    for (const bool to_one : {true, false}) {
      edits.emplace_back([=](Call& c) {
        if (!c.fp8) return;
        std::vector<float>& descales = (*c.fp8).*member;
        const auto is_one = [](float descale) { return descale == 1; };
        if (std::all_of(descales.begin(), descales.end(), is_one)) return;
        for (std::size_t head = 0; head < descales.size(); ++head)
          descales[head] = to_one ? 1 : head % 2 == 0 ? 2 : 0.5F;
      });
    }
  }
}

void simpler_values(const Call& call, Edits& edits) {
  edits.emplace_back([](Call& c) { c.values = {}; });
  edits.emplace_back([](Call& c) {
    c.values = {.seed = c.values.seed, .v = c.values.v, .v_gain = c.values.v_gain, .probes = c.values.probes};
  });
  edits.emplace_back(
      [](Call& c) { c.values = {c.values.seed, c.values.scores, c.values.score_gain, c.values.needle}; });
  edits.emplace_back([](Call& c) { c.values.seed = 0; });
  edits.emplace_back([](Call& c) { c.values.score_gain = 1; });
  edits.emplace_back([](Call& c) { c.values.v_gain = 1; });
  edits.emplace_back([](Call& c) { c.values.k_gain = 1; });
  edits.emplace_back([](Call& c) {
    for (Request& request : c.requests) request.path.clear();
  });
  for (const int probe : call.values.probes) {
    edits.emplace_back([=](Call& c) {
      c.values.probes = c.values.probes.empty() ? std::vector<int>{} : std::vector{probe};
    });
  }
  edits.emplace_back([](Call& c) {
    for (Request& request : c.requests) request.prefix.reset();
  });
}

void simpler_mask(const Call& call, Edits& edits) {
  if (!call.mask) return;
  const auto add = [&](const std::function<void(Mask&)>& edit) {
    edits.emplace_back([edit](Call& c) {
      if (c.mask) edit(*c.mask);
    });
  };
  if (call.has_tree()) {
    // These try the smallest trees with a fork, and then a chain.
    add([](Mask& m) { m = m.parents.empty() ? tree_mask(0, {-1, 0, 0}) : m; });
    add([](Mask& m) { m = m.parents.empty() ? tree_mask(0, {-1, 0, 0, 1}) : m; });
    return add([](Mask& m) { m = tree_mask(0, {-1}); });
  }
  add([](Mask& m) { m.type = std::min(m.type, MaskType::same); });
  add([](Mask& m) { m.pattern = MaskPattern::none; });
  add([](Mask& m) { m.pattern = std::min(m.pattern, MaskPattern::random); });
  add([](Mask& m) { m.empty_rows = false; });
  add([](Mask& m) { m.hidden = Hidden::minus_infinity; });
  add([](Mask& m) { m.bias = 0; });
  add([](Mask& m) { m.bias = std::min(m.bias, 4.0F); });
  add([](Mask& m) { m.seed = 0; });
  add([](Mask& m) { m.broadcasting = Broadcasting::size_one; });
  for (const Axis axis : call.mask->broadcast.members()) add([=](Mask& m) { m.broadcast.set(axis, false); });
}

}  // namespace attnfuzz::attention
