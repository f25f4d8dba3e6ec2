// Checks the unused items of a file against the sizes of its attention call.
#include <set>

#include "recording/attention/arrangement.hpp"
#include "recording/unknown.hpp"

namespace attnfuzz::recording {
namespace {

/// Whether the numbers only repeat the call's lengths, their sums or its sizes.
bool repeats_lengths(const Unused& item, const Arrangement& call) {
  if (!item.numbers) return false;
  for (const auto& [places, grid] : {std::pair{&call.lengths.q, &call.q}, {&call.lengths.kv, &call.k}}) {
    std::vector<double> lengths;
    std::vector<double> offsets{0};
    for (const Place& place : *places) {
      lengths.push_back(static_cast<double>(place.len));
      offsets.push_back(offsets.back() + lengths.back());
    }
    if (lengths.empty() || item.numbers == lengths || item.numbers == offsets) return true;
    const double longest = std::ranges::max(lengths);
    for (const double size : {longest, offsets.back(), static_cast<double>(grid->token.size)}) {
      if (item.numbers == std::vector{size}) return true;
    }
  }
  return false;
}

std::string doubt_about_lengths(const Unused& item, const Arrangement& call) {
  if (plain_word(item.name) == "cache_position") {
    // A static cache has more slots than keys, and only cache_position says how many are in use.
    const bool is_full = !call.masks.empty() || !item.numbers || item.numbers->empty() ||
                         item.numbers->back() + 1 >= static_cast<double>(longest_of(call.lengths.kv));
    return is_full ? "" : "says that only some of K's slots hold keys (--kv-lens)";
  }
  if (!sounds_like_lengths(item.name) || has_word(item.name, "max") || repeats_lengths(item, call)) return "";
  return "sounds like lengths that differ from the call's, but is not a name that attnfuzz knows";
}

std::string doubt_about_shape(const Array& array, const Arrangement& call) {
  if (array.rank() == 0 || is_spare_result(array.name)) return "";
  const auto sizes = [](const Grid& grid, const Places& places) {
    const std::int64_t longest = longest_of(places);
    return std::set{longest, grid.layout.starts_with('p') ? longest : grid.token.size};
  };
  const std::int64_t batch = std::ssize(call.lengths.q);
  const std::int64_t heads = call.q.head.size;
  const Shape& shape = array.shape;
  if (array.rank() == 1 && heads > 1 && shape[0] == heads && array.storage.is_floating())
    return "has a number for each head, as sinks and ALiBi slopes do, but is not a name that attnfuzz knows";
  const auto is_outer = [&](std::int64_t size) {
    return size == 1 || size == batch || size == heads || size == batch * heads;
  };
  const bool has_keys = array.count() > 1 && sizes(call.k, call.lengths.kv).contains(shape.back());
  const bool has_rows = array.rank() >= 2 && sizes(call.q, call.lengths.q).contains(shape[array.rank() - 2]);
  // Token ids also have one entry for each key. So an array without an axis for rows is suspect only if it is
  // boolean or has at least three axes.
  const bool is_like_mask = array.storage.kind == Storage::Kind::boolean || array.rank() >= 3;
  if (has_keys && (has_rows || is_like_mask) &&
      std::all_of(shape.begin(), shape.end() - (has_rows ? 2 : 1), is_outer))
    return "has the shape of the scores, as a mask or a bias does, but is not a name that attnfuzz knows";
  return "";
}

/// Refuses a second call under other names, such as q_1, k_1, v_1 and out_1 beside q, k, v and out.
void rule_out_further_call(const std::vector<Array>& unused) {
  const auto named = [&](std::string_view words) {
    return std::ranges::find_if(unused, [&](const Array& array) {
      return array.rank() >= 2 && has_word(array.name, words) && !is_spare_result(array.name);
    });
  };
  const auto q = named("q query queries");
  const auto out = named("o out output");
  if (q == unused.end() || out == unused.end() || named("k key keys kv") == unused.end()) return;
  reject(
      "{0} and {1} may belong to a further call; save each call in a file or a dict of its own, or give "
      "--ignore {1}",
      excerpt(q->name), excerpt(out->name));
}

}  // namespace

void rule_out_unused(const Archive& unused, const Arrangement& call) {
  rule_out_further_call(unused.arrays);
  rule_out_unknown(unused, [&](const Unused& item) {
    const std::string why = doubt_about_lengths(item, call);
    return why.empty() && item.array != nullptr ? doubt_about_shape(*item.array, call) : why;
  });
}

}  // namespace attnfuzz::recording
