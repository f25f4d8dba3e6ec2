#include "recording/attention/extend.hpp"

#include "problem/attention/validate.hpp"

namespace attnfuzz::recording {
namespace {

Grid new_tokens_of(const Array& array, const Grid& cache, const Grid& q) {
  const Shape wanted{q.token.size, cache.head.size, cache.column.size};
  if (array.shape != wanted || q.is_dense() || !cache.further_columns.empty())
    reject("{} must be {}, with a token for each row of a packed Q", array.title(), shape_text(wanted));
  if (array.storage != cache.array.storage) {
    reject("{} is stored as {} and {} as {}, but all of a request's keys must have the same type", array.name,
           array.storage.name(), cache.array.name, cache.array.storage.name());
  }
  return grid_of(array, "thd");
}

/// Whether each request's cached tokens end with its new tokens, bit for bit.
bool ends_with_them(const Grid& cache, const Grid& fresh, const Lengths& lengths) {
  Places tails = lengths.kv;
  for (std::size_t b = 0; b < tails.size(); ++b) {
    tails[b].start = tails[b].len - lengths.q[b].len;
    tails[b].len = lengths.q[b].len;
    if (tails[b].start < 0) return false;
  }
  const auto bits_of = [](const Grid& grid, const Places& places) {
    std::string bits;
    walk(grid, places, [&](const std::byte* element) {
      bits.append(reinterpret_cast<const char*>(element), grid.array.storage.bytes);
      return true;
    });
    return bits;
  };
  return bits_of(cache, tails) == bits_of(fresh, lengths.q);
}

}  // namespace

void add_new_keys(const TensorsByRole& tensors, const Grid& q, Grid& k, Grid& v, Lengths& lengths,
                  Notes& notes) {
  const Array* keys = tensors.find(Role::k_extend);
  const Array* values = tensors.find(Role::v_extend);
  if (keys == nullptr && values == nullptr) return;
  if (keys == nullptr || values == nullptr || !tensors.is_paged())
    throw Error("k_extend and v_extend must both be present, together with a cache and its page table");
  const Grid new_k = new_tokens_of(*keys, k, q);
  const Grid new_v = new_tokens_of(*values, v, q);
  if (ends_with_them(k, new_k, lengths) && ends_with_them(v, new_v, lengths))
    return add_note(notes, "the keys that the table lists already end with {}", keys->name);
  add_note(notes, "{} and {} come after the keys that the table lists", keys->name, values->name);
  k.new_tokens = new_k;
  v.new_tokens = new_v;
  for (std::size_t b = 0; b < lengths.q.size(); ++b) {
    Place& place = lengths.kv[b];
    place.new_start = lengths.q[b].start;
    place.new_len = lengths.q[b].len;
    place.len += place.new_len;
  }
  check_limit(longest_of(lengths.kv), limits::kLength, "tokens in a request");
}

}  // namespace attnfuzz::recording
