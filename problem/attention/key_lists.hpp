// The lists of keys of sparse attention. Like values.hpp, these functions are part of the case format.
// docs/reference/sparse.md describes them.
#pragma once

#include <cstdint>
#include <vector>

#include "support/enums.hpp"

namespace attnfuzz {

/// Where a list has invalid entries. With `none`, it has them only if the request has too few keys to fill
/// it.
enum class Gaps { none, trailing, leading, scattered };
constexpr auto names(Gaps) { return std::array{"none", "trailing", "leading", "scattered"}; }

/// What an invalid entry holds. `past_end` is the first index that is out of range.
enum class InvalidEntry { minus_one, past_end, huge, negative };
constexpr auto names(InvalidEntry) { return std::array{"minus_one", "past_end", "huge", "negative"}; }

/// Whether the lists have lengths, and whether those differ among a request's rows.
enum class ListLengths { none, per_request, per_row };
constexpr auto names(ListLengths) { return std::array{"none", "per_request", "per_row"}; }

/// This many consecutive rows share a list, and each entry names this many consecutive keys.
struct ListBlock {
  int rows = 1;
  int keys = 1;

  bool operator==(const ListBlock&) const = default;
};

struct KeyLists {
  int width = 1;
  std::uint32_t seed = 0;
  Gaps gaps = Gaps::none;
  InvalidEntry invalid = InvalidEntry::minus_one;
  ListLengths lengths = ListLengths::none;
  bool repeats = false;     ///< About one entry in four repeats an earlier one, and counts again.
  bool sorted = false;      ///< The valid entries ascend.
  bool empty_rows = false;  ///< About one list in four has no valid entry.
  ListBlock block;

  bool has_blocks() const { return block != ListBlock{}; }
  bool operator==(const KeyLists&) const = default;
};

struct KeyList {
  static constexpr int kInvalid = -1;

  std::vector<int> entries;  ///< Each is a block's index among those of its request, or kInvalid.
  int length = 0;            ///< Later entries do not count, although they name real keys.
};

/// List `index` of a request with `kv_len` keys. Unless it is empty, it names the block that holds `own_key`.
KeyList key_list(const KeyLists& lists, int sequence, int index, int kv_len, std::int64_t own_key);

class Members;
void members(Members& m, KeyLists& lists);

}  // namespace attnfuzz
