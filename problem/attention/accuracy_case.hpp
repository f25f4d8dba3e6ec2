// What the calls of an accuracy case must be like for its statistics to hold.
#pragma once

#include "problem/attention/call.hpp"
#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// Each halves the chance of a false alarm.
inline constexpr int kAccuracyCalls = 32;

/// Matrix units truncate, which over longer rows is a bias of its own.
inline constexpr int kAccuracyKeys = 1024;
/// With fewer keys than this, weights are often exact and an ideal kernel's error says little.
inline constexpr int kFewestAccuracyKeys = 16;

/// Throws an Error that names the field. The calls must be valid.
void validate_accuracy(const Case& c);

/// An ideal kernel is no yardstick for one that declares coarser steps.
bool accuracy_applies(const Contract& contract);

}  // namespace attnfuzz::attention
