// Lists of keys in which every entry is a choice of its own. A case has only a seed for its lists.
#pragma once

#include <string>
#include <vector>

#include "problem/attention/stages.hpp"
#include "properties/choices.hpp"

namespace attnfuzz::fuzz {

struct ChosenLists {
  int width = 1;
  /// With blocks, each request has room for this many lists. Without them it is 0, and the lists are packed.
  int lists_per_request = 0;
  std::vector<std::vector<KeyList>> meant;  ///< Each request's lists, as the oracle reads them.
  std::vector<std::int32_t> indices;        ///< The same lists, as a kernel gets them.
  std::vector<std::int32_t> lengths;        ///< It is empty if every entry counts.
};

/// The call must have the form thd, and lists. Only the sides of their blocks are taken from those.
ChosenLists choose_lists(Choices& choices, const Call& call);

std::string describe(const ChosenLists& lists);

}  // namespace attnfuzz::fuzz
