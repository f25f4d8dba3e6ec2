#pragma once

#include <algorithm>
#include <list>
#include <vector>

namespace attnfuzz {

/// Sorts by ascending key. With libstdc++ 12, Clang warns that std::stable_sort uses a deprecated function.
template <class T>
void stable_sort_by(std::vector<T>& items, const auto& key_of) {
  std::list<T> list(std::move_iterator(items.begin()), std::move_iterator(items.end()));
  list.sort([&](const T& a, const T& b) { return key_of(a) < key_of(b); });
  std::ranges::move(list, items.begin());
}

}  // namespace attnfuzz
