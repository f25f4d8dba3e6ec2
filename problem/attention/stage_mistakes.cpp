#include "problem/attention/stage_mistakes.hpp"

#include <algorithm>
#include <array>

namespace attnfuzz {

std::span<const ListMistake> list_mistakes() {
  static constexpr auto kAll = std::to_array<ListMistake>(
      {{{"topk_length", "entries past topk_length count too"},
        [](KeyList& list) { list.length = static_cast<int>(list.entries.size()); }},
       {{"topk_length", "one entry past topk_length counts too"},
        [](KeyList& list) {
          list.length = std::min(list.length + 1, static_cast<int>(list.entries.size()));
        }},
       {{"last_entry", "a list's last entry is lost"},
        [](KeyList& list) { list.length = std::max(list.length - 1, 0); }},
       {{"invalid_entry", "an invalid entry is taken as key 0"},
        [](KeyList& list) { std::ranges::replace(list.entries, KeyList::kInvalid, 0); }},
       {{"invalid_entry", "a list ends at its first invalid entry"},
        [](KeyList& list) {
          std::fill(std::ranges::find(list.entries, KeyList::kInvalid), list.entries.end(),
                    KeyList::kInvalid);
        }},
       {{"repeats", "a key that is listed twice counts once"}, [](KeyList& list) {
          list.entries.resize(list.length);
          std::ranges::sort(list.entries);
          list.length = static_cast<int>(std::ranges::unique(list.entries).begin() - list.entries.begin());
        }}});
  return kAll;
}

}  // namespace attnfuzz
