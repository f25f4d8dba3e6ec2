#include <algorithm>
#include <climits>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/draw.hpp"

namespace attnfuzz::attention {
namespace {

int longest_length(const Call& call) {
  const Extents extents = extents_of(call);
  return std::max({extents.max_q_len, extents.max_kv_len, 2});
}

int draw_window(Choices& choices, const Call& call, int longest) {
  if (choices.one_in(5)) return choices.pick({longest - 1, longest, longest + 1, 1 << 16, 1 << 30, INT_MAX});
  return draw_length(choices, call, longest) - choices.between(0, 1);
}

int draw_temperature(Choices& choices, const Call& call, int longest) {
  return choices.one_in(2) ? draw_length(choices, call, longest) : choices.pick({2, 2, 3, 4, 8, 512});
}

float draw_scale(Choices& choices, const Contract& contract) {
  if (contract.nonpositive_scale && choices.one_in(4)) return choices.pick({0.0F, -0.125F, -1.0F, -0.3F});
  return choices.pick({1.0F, 0.25F, 0.3F, 0.05F, 0.0625F, 0x1p-10F, 0.001F, 4.0F, 10.0F});
}

/// The slopes are random, so a kernel cannot derive them from the head's index. Slope times length stays at
/// about 1,000 or below, because a larger bias only widens the bound.
std::vector<float> draw_slopes(Choices& choices, int heads, int longest) {
  float unit = choices.pick({0x1p-8F, 0x1p-10F, 0x1p-6F});
  while (unit * 256 * static_cast<float>(longest) > 1024) unit /= 2;
  const int lowest = choices.one_in(6) ? -256 : 0;
  DerivedChoices each(choices);
  std::vector<float> slopes(heads);
  for (float& slope : slopes) slope = unit * static_cast<float>(each.between(lowest, 256));
  return slopes;
}

/// Most sinks weigh about as much as all keys together. The rest are negligible or overwhelming.
std::vector<float> draw_sinks(Choices& choices, int heads) {
  const float unit = choices.pick({0.25F, 0.25F, 0.25F, 0.5F, 8.0F});
  DerivedChoices each(choices);
  std::vector<float> sinks(heads);
  for (float& sink : sinks) sink = unit * static_cast<float>(each.between(-12, 28));
  return sinks;
}

}  // namespace

void draw_per_head(Choices& choices, Call& call) {
  const int longest = longest_length(call);
  if (!call.options.sinks.empty()) call.options.sinks = draw_sinks(choices, call.heads.q);
  if (!call.slopes.empty()) call.slopes = draw_slopes(choices, call.heads.q, longest);
  if (!call.has_request_slopes()) return;
  for (Request& request : call.requests) request.slopes = draw_slopes(choices, call.heads.q, longest);
}

void draw_options(Choices& choices, const Contract& contract, Call& call, std::optional<int> for_length) {
  const int longest = for_length.value_or(longest_length(call));
  const auto with = [&](Feature feature, int one_in) {
    return contract.has(feature) && choices.uses(feature, one_in);
  };
  Options& options = call.options = {};

  options.causal = contract.has(Feature::causal) && choices.mostly_uses(Feature::causal, 3);
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const Feature feature = feature_of(option);
    // A causal mask overrides a right window, so the two are seldom drawn together.
    if (feature == Feature::causal ||
        !with(feature, feature == Feature::right_window && options.causal ? 16 : option.one_in))
      return;
    T& value = options.*option.member;
    if constexpr (Option<T, Slot>::kIsPerHead) {
      value = draw_sinks(choices, call.heads.q);
    } else if constexpr (std::is_same_v<T, int>) {
      value =
          std::max(option.least, feature == Feature::temperature ? draw_temperature(choices, call, longest)
                                                                 : draw_window(choices, call, longest));
    } else if constexpr (std::is_same_v<T, float>) {
      value = choices.pick({1.0F, 0.25F, 2.5F, 5.0F, 30.0F, 50.0F, 500.0F});
    } else if constexpr (std::is_same_v<T, std::optional<float>>) {
      value = draw_scale(choices, contract);
    } else {
      value = static_cast<T>(1);
    }
  });
  if (!with(Feature::alibi, 4)) return;
  if (!with(Feature::alibi_per_request, 2)) {
    call.slopes = draw_slopes(choices, call.heads.q, longest);
    return;
  }
  DerivedChoices each(choices);
  for (Request& request : call.requests) request.slopes = draw_slopes(each, call.heads.q, longest);
}

}  // namespace attnfuzz::attention
