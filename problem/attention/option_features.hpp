// Connects the table of options with the features.
#pragma once

#include "problem/feature.hpp"

namespace attnfuzz {

/// For each option in the table, its own feature and any that it refines.
inline constexpr auto kFeaturesOfOptions = std::apply(
    [](const auto&... option) {
      return std::array{Features::where(
          [&](Feature f) { return name_of(f) == option.feature || name_of(f) == option.refines; })...};
    },
    kOptions);

constexpr Feature feature_of(const OptionInfo& option) { return *from_name<Feature>(option.feature); }

template <class Predicate>
constexpr Features features_of_options(Predicate is_wanted) {
  Features features;
  for_each_option([&](const OptionInfo& option) { features.set(feature_of(option), is_wanted(option)); });
  return features;
}

/// The features that change the exact answer.
inline constexpr Features kMathFeatures =
    features_of_options([](const OptionInfo& option) { return *option.refines == 0; }) |
    Features{Feature::alibi, Feature::alibi_per_request, Feature::gqa, Feature::tree, Feature::descale};

inline constexpr Features kPositionalFeatures =
    features_of_options([](const OptionInfo& option) { return option.is_positional; }) |
    Features{Feature::alibi};

inline Features features_used(const Options& options) {
  Features used;
  std::size_t row = 0;
  for_each_option([&](const auto& option) {
    used = used | (option.is_on(options) ? kFeaturesOfOptions[row] : Features{});
    ++row;
  });
  return used;
}

/// Turns off every option that uses the feature.
inline void turn_off(Options& options, Feature feature) {
  std::size_t row = 0;
  for_each_option([&](const auto& option) {
    if (kFeaturesOfOptions[row++].has(feature)) options.*option.member = option.off();
  });
}

}  // namespace attnfuzz
