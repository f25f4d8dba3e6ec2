#include "fuzz/attention/list_model.hpp"

#include <fmt/format.h>

#include <climits>

#include "support/saturating.hpp"

namespace attnfuzz::fuzz {
namespace {

/// This is a little more than two of the kernel's tiles of keys.
constexpr int kWidestList = 70;

/// How one request's entries are written for a kernel.
struct Numbering {
  const Call& call;
  const Request& request;
  int first_key;  ///< The request's place in a packed cache.

  int blocks() const { return static_cast<int>(ceil_div(request.kv_len, call.lists->block.keys)); }

  /// The first number that is out of range.
  int end() const {
    if (call.lists->has_blocks()) return blocks();
    const auto& paging = call.placement.paging;
    return paging ? paging->pool_pages * paging->page_size
                  : static_cast<int>(extents_of(call).kv_rows) + call.placement.spare_tokens;
  }

  int number_of(int block) const {
    if (call.lists->has_blocks()) return block;
    const auto& paging = call.placement.paging;
    if (!paging) return first_key + block;
    return request.pages[block / paging->page_size] * paging->page_size + block % paging->page_size;
  }
};

/// Returns any number that is negative, or at least `end`.
int choose_invalid(Choices& choices, int end) {
  if (!choices.one_in(4)) return choices.pick({-1, -1, -2, end, end + 1, INT_MAX, INT_MIN});
  const auto any = static_cast<std::int32_t>(choices.below(std::uint64_t{1} << 32U));
  return any >= 0 && any < end ? -1 - any : any;
}

/// A list is made of runs, each of consecutive blocks or of one invalid number. Most have a single entry.
KeyList choose_list(Choices& choices, const Numbering& numbering, bool has_length, ChosenLists& lists) {
  const int blocks = numbering.blocks();
  KeyList list{.length = lists.width - (has_length ? choices.between(0, lists.width) : 0)};
  if (has_length) lists.lengths.push_back(list.length);
  for (int left = lists.width; left > 0;) {
    const bool is_invalid = choices.one_in(3) || blocks == 0;
    const int first = is_invalid ? choose_invalid(choices, numbering.end()) : choices.between(0, blocks - 1);
    const int count = choices.one_in(3) ? choices.between(1, left) : 1;
    for (int i = 0; i < count; ++i) {
      list.entries.push_back(is_invalid ? KeyList::kInvalid : (first + i) % blocks);
      lists.indices.push_back(is_invalid ? first : numbering.number_of(list.entries.back()));
    }
    left -= count;
  }
  return list;
}

}  // namespace

ChosenLists choose_lists(Choices& choices, const Call& call) {
  ChosenLists lists{.width = choices.between(1, kWidestList)};
  const bool has_lengths = choices.one_in(2);
  if (call.lists->has_blocks())
    lists.lists_per_request = static_cast<int>(ceil_div(extents_of(call).max_q_len, call.lists->block.rows));
  int first_key = 0;
  for (const Request& request : call.requests) {
    std::vector<KeyList>& meant = lists.meant.emplace_back();
    const int count = lists_of(*call.lists, request);
    for (int i = 0; i < count; ++i)
      meant.push_back(choose_list(choices, {call, request, first_key}, has_lengths, lists));
    // No row has these lists, and a kernel that follows one reads far past its end.
    const std::size_t unused = std::max(lists.lists_per_request - count, 0);
    lists.indices.insert(lists.indices.end(), unused * lists.width, 0);
    lists.lengths.insert(lists.lengths.end(), has_lengths ? unused : 0, INT_MAX);
    first_key += request.kv_len;
  }
  return lists;
}

std::string describe(const ChosenLists& lists) {
  std::string text = fmt::format("lists of {}, in place of the call's own", lists.width);
  for (std::size_t i = 0; i * lists.width < lists.indices.size(); ++i) {
    text += fmt::format("\nindices[{}] [{}]", i,
                        fmt::join(std::span(lists.indices).subspan(i * lists.width, lists.width), ", "));
  }
  return lists.lengths.empty() ? text
                               : fmt::format("{}\ntopk_length [{}]", text, fmt::join(lists.lengths, ", "));
}

}  // namespace attnfuzz::fuzz
