// Mistakes with lists of keys, scaled caches and rotary that both `check` and `judge` try as causes.
#pragma once

#include <span>

#include "problem/attention/key_lists.hpp"

namespace attnfuzz {

struct NamedMistake {
  const char* name;
  const char* text;
};

/// A mistake that changes each list by itself.
struct ListMistake : NamedMistake {
  void (*edit)(KeyList& list);
};
std::span<const ListMistake> list_mistakes();

inline constexpr NamedMistake kListsIgnored{"lists_ignored",
                                            "the lists are ignored, and each row attends to all keys"};
inline constexpr NamedMistake kScalesOfKForV{"scales_swapped", "V is multiplied by K's scales"};
inline constexpr NamedMistake kFirstScaleOfRow{"first_scale", "every block takes its row's first scale"};
inline constexpr NamedMistake kNibblesExchanged{"nibbles", "the two codes in each byte are exchanged"};
inline constexpr NamedMistake kQNotRotated{"q_not_rotated", "Q is not rotated"};
inline constexpr NamedMistake kQAlwaysAdvances{
    "rotary_position",
    "each row of Q is rotated for its own position, although there is no causal mask or window"};
inline constexpr NamedMistake kQNeverAdvances{"rotary_position",
                                              "every row of Q is rotated for the position of the first"};
inline constexpr NamedMistake kQWithoutPad{"rotary_position", "Q's positions leave out cache_leftpad"};

}  // namespace attnfuzz
