#include "recording/attention/extend.hpp"

#include <fmt/core.h>

#include <cstring>

#include "problem/attention/validate.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

Piece new_tokens_of(const Array& array, const Grid& cache, const Grid& q) {
  const Shape wanted{q.token.size, cache.head.size, cache.column.size};
  if (array.shape != wanted || q.is_dense() || !cache.further_columns.empty()) {
    throw Error(fmt::format("{} must be {}, with a token for each row of a packed Q", array.title(),
                            shape_text(wanted)));
  }
  if (array.storage != cache.array.storage) {
    throw Error(fmt::format("{} is of {} and {} of {}, but the oracle takes a request's keys in one type",
                            array.name, array.storage.name(), cache.array.name, cache.array.storage.name()));
  }
  const Grid grid = grid_of(array, "thd");
  return {static_cast<const Axes&>(grid), array};
}

bool ends_with_them(const Grid& cache, const Piece& fresh, const Lengths& lengths) {
  const Bytes cached = cache.array.bytes();
  const Bytes apart = fresh.array.bytes();
  const int width = cache.array.storage.bytes;
  for (std::size_t b = 0; b < lengths.q.size(); ++b) {
    const Place& rows = lengths.q[b];
    const Place& keys = lengths.kv[b];
    if (keys.len < rows.len) return false;
    for (std::int64_t row = 0; row < rows.len; ++row) {
      for (std::int64_t i = 0; i < cache.head.size * cache.column.size; ++i) {
        const auto within = [&](const Axes& axes) {
          return i / cache.column.size * axes.head.stride + i % cache.column.size * axes.column.stride;
        };
        const std::int64_t here = keys.offset(cache, keys.len - rows.len + row) + within(cache);
        const std::int64_t there = rows.offset(fresh.axes, row) + within(fresh.axes);
        if (std::memcmp(cached.data() + here * width, apart.data() + there * width, width) != 0) return false;
      }
    }
  }
  return true;
}

}  // namespace

void add_new_keys(const TensorsByRole& cast, Arrangement& call) {
  const Array* keys = cast.find(Role::k_extend);
  const Array* values = cast.find(Role::v_extend);
  if (keys == nullptr && values == nullptr) return;
  if (keys == nullptr || values == nullptr || !call.paged)
    throw Error("k_extend and v_extend need each other, and a cache with its table");
  const Piece k = new_tokens_of(*keys, call.k, call.q);
  const Piece v = new_tokens_of(*values, call.v, call.q);
  if (ends_with_them(call.k, k, call.lengths) && ends_with_them(call.v, v, call.lengths))
    return call.notes.push_back(fmt::format("the table's keys end with {} already", keys->name));
  call.notes.push_back(
      fmt::format("{} and {} come after the keys that the table lists", keys->name, values->name));
  call.k.new_tokens = k;
  call.v.new_tokens = v;
  for (std::size_t b = 0; b < call.lengths.q.size(); ++b) {
    Place& place = call.lengths.kv[b];
    place.new_start = call.lengths.q[b].start;
    place.new_len = call.lengths.q[b].len;
    place.len += place.new_len;
    if (place.len > limits::kLength)
      throw Error(fmt::format("has a request past the limit of {} tokens", with_commas(limits::kLength)));
  }
}

}  // namespace attnfuzz::recording
