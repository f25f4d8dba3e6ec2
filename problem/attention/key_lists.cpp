#include "problem/attention/key_lists.hpp"

#include <algorithm>
#include <numeric>

#include "support/members.hpp"
#include "support/mix_bits.hpp"
#include "support/saturating.hpp"

namespace attnfuzz {
namespace {

class ListBits {
 public:
  explicit ListBits(std::uint64_t seed) : state_(mix_bits(seed + kGoldenStep)) {}

  ListBits of_part(int part) const { return ListBits(state_ + static_cast<std::uint64_t>(part)); }
  int below(int bound) {
    return static_cast<int>(mix_bits(state_ += kGoldenStep) % static_cast<unsigned>(bound));
  }
  /// A count from 1 to `most`, which is often at or next to an end.
  int count_up_to(int most) {
    const int any = 1 + below(most);
    return std::max(std::array{any, any, any, most, most - 1, 1}.at(below(6)), 1);
  }

 private:
  std::uint64_t state_;
};

/// Returns `count` of the `blocks`, starting at `first`. They are distinct unless the lists have repeats.
std::vector<int> chosen_blocks(const KeyLists& lists, ListBits& bits, int blocks, int first, int count) {
  std::int64_t step = 1 + bits.below(blocks);
  while (std::gcd(step, std::int64_t{blocks}) != 1) ++step;
  std::vector<int> chosen(count);
  for (int i = 0; i < count; ++i) {
    const bool repeats = lists.repeats && i > 0 && bits.below(4) == 0;
    chosen[i] = repeats ? chosen[bits.below(i)] : static_cast<int>((first + i * step) % blocks);
  }
  std::ranges::rotate(chosen, chosen.begin() + bits.below(count));
  if (lists.sorted) std::ranges::sort(chosen);
  return chosen;
}

}  // namespace

KeyList key_list(const KeyLists& lists, int sequence, int index, int kv_len, std::int64_t own_key) {
  ListBits of_request = ListBits(lists.seed).of_part(sequence);
  ListBits bits = of_request.of_part(index);
  const auto blocks = static_cast<int>(ceil_div(kv_len, lists.block.keys));
  const int most = blocks > 0 && lists.repeats ? lists.width : std::min(lists.width, blocks);
  KeyList list{std::vector(lists.width, KeyList::kInvalid), lists.width};

  ListBits& for_length = lists.lengths == ListLengths::per_request ? of_request : bits;
  const bool is_empty =
      most == 0 || (lists.empty_rows && (lists.gaps == Gaps::none ? for_length : bits).below(4) == 0);
  if (lists.lengths != ListLengths::none) {
    list.length = lists.gaps != Gaps::none ? for_length.count_up_to(lists.width)
                  : is_empty               ? 0
                                           : for_length.count_up_to(most);
    for (int i = list.length; i < lists.width; ++i) list.entries[i] = blocks > 0 ? bits.below(blocks) : 0;
  }
  if (is_empty) return list;

  const int room = std::min(list.length, most);
  const int count = lists.gaps == Gaps::none ? room : bits.count_up_to(room);
  const auto own = static_cast<int>(std::clamp<std::int64_t>(own_key, 0, kv_len - 1) / lists.block.keys);
  const std::vector<int> chosen = chosen_blocks(lists, bits, blocks, own, count);
  for (int slot = lists.gaps == Gaps::leading ? list.length - count : 0, next = 0; next < count; ++slot) {
    if (lists.gaps != Gaps::scattered || bits.below(list.length - slot) < count - next)
      list.entries[slot] = chosen[next++];
  }
  return list;
}

void members(Members& m, KeyLists& lists) {
  m.required("width", lists.width);
  m("seed", lists.seed);
  m("gaps", lists.gaps);
  m("invalid", lists.invalid);
  m("lengths", lists.lengths);
  m("repeats", lists.repeats);
  m("sorted", lists.sorted);
  m("empty_rows", lists.empty_rows);
  m("block_rows", lists.block.rows, 1);
  m("block_keys", lists.block.keys, 1);
}

}  // namespace attnfuzz
