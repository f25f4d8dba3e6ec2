#include "recording/attention/lengths.hpp"

#include <algorithm>

#include "problem/attention/validate.hpp"
#include "recording/attention/key_places.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

/// FlashAttention's names for KV lengths. They never count rows, and one number applies to every request.
constexpr std::string_view kFlashLengths = "cache_seqlens seqused_k";

/// Returns where each request's new keys lie in k_new. If Q has lengths, they hold for the new keys too.
Places appended_places(const Array& array, const Side& q_side, const std::optional<Places>& rows) {
  const Grid& q = q_side.grid;
  const std::int64_t tokens = grid_of(array, q.layout).token.size;
  Places places = rows.value_or(Places{{.len = tokens}});
  if (q_side.stated() && tokens != q.token.size)
    reject("{} must have a token for each row of {}", array.title(), q.array.title());
  if (!q_side.stated()) {
    for (Place& place : places) place.len = tokens;
  }
  return places;
}

/// Returns cache_seqlens with the new keys added.
Array lengths_after(const Array* before, const Array& new_keys, const Places& appended) {
  if (before == nullptr || !is_spelled(before->name, "cache_seqlens")) {
    reject(
        "has {0}, but no cache_seqlens with the lengths before the call; if the lengths and the cache "
        "already include the new keys, give --ignore for {0} and the new values",
        new_keys.name);
  }
  const Counts old = counts_of(*before);
  check_batch(std::ssize(old), before->name, std::ssize(appended), new_keys.title());
  std::vector<double> lengths(old.size());
  for (std::size_t b = 0; b < old.size(); ++b) lengths[b] = static_cast<double>(old[b] + appended[b].len);
  return Array::of(before->name + " with the new keys", lengths);
}

/// The KV lengths count the unused slots before each request's first key.
void skip_left_pads(const TensorsByRole& tensors, const Places& appended, Places& keys) {
  const Array& array = tensors.inputs.at(Role::cache_leftpad);
  for (const Role role : {Role::mask, Role::bias, Role::tree_mask, Role::k_extend}) {
    if (const Array* other = tensors.find(role)) reject_unmodelled(other->name, " beside a left pad");
  }
  const Counts pads = counts_of(array);
  check_batch(std::ssize(pads), array.name, std::ssize(keys), "K");
  for (std::size_t b = 0; b < keys.size(); ++b) {
    const std::int64_t used = keys[b].len - (appended.empty() ? 0 : appended[b].len);
    if (pads[b] > used)
      reject("{} has {} for request {}, whose length with the pad is only {}", array.name, pads[b], b, used);
    keys[b].left_pad = pads[b];
    keys[b].start += pads[b];
    keys[b].len -= pads[b];
  }
}

Counts lengths_of(const Places& places) {
  Counts lengths(places.size());
  std::ranges::transform(places, lengths.begin(), &Place::len);
  return lengths;
}

/// Infers the lengths of a packed tensor that has none from those of the other side, Q or K.
Places inferred(const Grid& grid, const Places& other, bool is_q, Notes& notes) {
  const char* flag = is_q ? "--q-lens" : "--kv-lens";
  if (other.size() == 1) return {{.len = grid.token.size}};
  if (is_q && grid.token.size == std::ssize(other)) {
    notes.emplace_back(
        "the recording has no lengths for Q, so each request is taken to have one row (--q-lens)");
    return end_to_end(Counts(other.size(), 1));
  }
  if (grid.token.size != total_length(other)) {
    reject("does not say how {} is cut into its {}; give {}", grid.array.title(),
           counted(std::ssize(other), "request"), flag);
  }
  add_note(notes, "each request is taken to have as many rows as keys ({})", flag);
  return end_to_end(lengths_of(other));
}

}  // namespace

Lengths find_lengths(const TensorsByRole& tensors, const Grid& q, const Grid& k, Notes& notes) {
  const auto first_of = [&](std::initializer_list<Role> roles, Role lengths) -> const Array* {
    for (const Role role : roles) {
      const bool overruled = tensors.has(lengths) && tensors.find(lengths)->name.starts_with("--");
      if (tensors.has(role) && !overruled && !(role == Role::kv_indptr && tensors.is_paged()))
        return tensors.find(role);
    }
    return nullptr;
  };
  const Side q_side{q, first_of({Role::cu_seqlens_q, Role::cu_seqlens}, Role::q_lens),
                    tensors.find(Role::q_lens)};
  Side k_side{k, first_of({Role::cu_seqlens_k, Role::kv_indptr, Role::cu_seqlens}, Role::kv_lens),
              tensors.find(Role::kv_lens)};
  check_limit(std::max(q.outer.size, k.is_dense() ? k.outer.size : 0), limits::kRequests, "requests");

  std::optional<Places> rows = q_side.places();
  const bool as_in_flash = k_side.lengths != nullptr && is_spelled(k_side.lengths->name, kFlashLengths);
  Array for_each;
  if (as_in_flash && rows && k_side.lengths->count() == 1) {
    for_each = Array::of(k_side.lengths->name, std::vector(rows->size(), k_side.lengths->values(1).front()));
    k_side.lengths = &for_each;
  }
  if (tensors.is_pool) {
    // Any row may list any slot, so no KV length has an effect.
    if (!rows) rows = Places{{.len = q.token.size}};
    return {*rows, Places(rows->size(), {.len = k.outer.size * k.token.size})};
  }
  Places appended;
  Array with_new_keys;
  if (const Array* new_keys = tensors.find(Role::k_new)) {
    appended = appended_places(*new_keys, q_side, rows);
    with_new_keys = lengths_after(k_side.lengths, *new_keys, appended);
    k_side.lengths = &with_new_keys;
  }
  std::optional<Places> keys = key_places(tensors, k_side, notes);
  // PyTorch lets a batch share one K and V.
  if (q.is_dense() && q.outer.size > 1 && k.is_dense() && k.outer.size == 1 && !k_side.stated() &&
      keys->size() == 1)
    keys = Places(q.outer.size, keys->front());
  if (!rows && !keys) keys = Places{{.len = k.token.size}};
  if (!q_side.stated() && !k_side.stated() && !tensors.is_paged() && (keys ? keys : rows)->size() == 1)
    notes.emplace_back(
        "the recording has no lengths, so it is taken to be one request (--q-lens, --kv-lens)");
  if (!rows) rows = inferred(q, *keys, true, notes);
  if (!keys) keys = inferred(k, *rows, false, notes);
  const bool is_moved =
      tensors.has(Role::cache_batch_idx) || tensors.has(Role::cache_leftpad) || !appended.empty();
  const bool may_count_rows = !is_moved && q.is_dense() && k.is_dense() && q.token.size == k.token.size &&
                              q.token.size > 1 && !q_side.stated() && k_side.stated() &&
                              lengths_of(*rows) != lengths_of(*keys) && q.outer.size == k.outer.size;
  if (may_count_rows && !as_in_flash) {
    if (const std::string name = k_side.origin();
        name.find('k') != std::string::npos || name.find("cache") != std::string::npos) {
      throw Error(name +
                  " counts keys, and does not say whether the rows past them are padding; give --q-lens");
    }
    notes.push_back(k_side.origin() +
                    " is taken to count the rows too, and the padding after them is not judged (--q-lens)");
    rows = keys;
  } else if (const std::int64_t spare = q.outer.size * q.token.size - total_length(*rows); spare > 0) {
    add_note(notes, "{} of {} belong to no request, and are not judged", counted(spare, "row"), q.array.name);
  }
  check_batch(std::ssize(*rows), q_side.origin(), std::ssize(*keys), k_side.origin());
  check_limit(std::max(longest_of(*rows), longest_of(*keys)), limits::kLength, "tokens in a request");
  if (tensors.has(Role::cache_leftpad)) skip_left_pads(tensors, appended, *keys);
  return {*std::move(rows), *std::move(keys), may_count_rows && as_in_flash, appended};
}

}  // namespace attnfuzz::recording
