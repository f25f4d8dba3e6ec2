#include "recording/attention/lengths.hpp"

#include <algorithm>
#include <cmath>

#include "problem/attention/validate.hpp"
#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

using Counts = std::vector<std::int64_t>;

/// FlashAttention's names for KV lengths. They never count rows, and one number applies to every request.
constexpr std::string_view kFlashLengths = "cache_seqlens seqused_k";

/// Reads a list of lengths or offsets.
Counts counts_of(const Array& array) {
  if (array.squeezed().rank() > 1) throw Error(array.title() + " must be a list");
  Counts counts;
  for (const double value : array.values(limits::kRequests + 1)) {
    if (!(value >= 0 && value < 0x1p40) || value != std::floor(value))
      reject("{}[{}] is {}, which is not a valid length", array.name, counts.size(), value);
    counts.push_back(static_cast<std::int64_t>(value));
  }
  return counts;
}

Places between_offsets(const Array& array) {
  const Counts starts = counts_of(array);
  if (starts.empty() || starts.front() != 0) {
    throw Error(array.name +
                " must start with 0 and have one more entry than there are requests; to give lengths "
                "instead, use --q-lens and --kv-lens");
  }
  Places places;
  for (std::size_t i = 1; i < starts.size(); ++i) {
    if (starts[i] < starts[i - 1])
      reject("{} falls from {} to {} at entry {}", array.name, starts[i - 1], starts[i], i);
    places.push_back({.len = starts[i] - starts[i - 1], .start = starts[i - 1]});
  }
  return places;
}

Places end_to_end(const Counts& lengths) {
  Places places;
  std::int64_t start = 0;
  for (const std::int64_t len : lengths) {
    places.push_back({.len = len, .start = start});
    start += len;
  }
  return places;
}

void check_batch(std::int64_t has, const std::string& name, std::int64_t wanted, const std::string& other) {
  if (has != wanted)
    reject("{} is for {}, but {} is for {}", name, counted(has, "request"), other, with_commas(wanted));
}

/// What the file says about the lengths of Q, or about those of K.
struct Side {
  const Grid& grid;
  const Array* offsets;
  const Array* lengths;

  std::string origin() const {
    return lengths != nullptr ? lengths->name : offsets != nullptr ? offsets->name : grid.array.title();
  }

  /// Returns the places that the lengths and offsets give, treating the tensor as packed.
  std::optional<Places> stated() const {
    if (lengths == nullptr)
      return offsets == nullptr ? std::nullopt : std::optional(between_offsets(*offsets));
    const Counts used = counts_of(*lengths);
    if (offsets == nullptr) return end_to_end(used);
    Places places = between_offsets(*offsets);
    check_batch(std::ssize(used), lengths->name, std::ssize(places), offsets->name);
    for (std::size_t i = 0; i < places.size(); ++i) places[i].len = used[i];
    return places;
  }

  /// Returns nothing for a packed tensor that has neither lengths nor offsets.
  std::optional<Places> places() const {
    std::optional<Places> places = stated();
    if (grid.is_dense() && !places) places = Places(grid.outer.size, {.len = grid.token.size});
    // A batch of one may hold packed requests.
    if (grid.is_dense() && grid.outer.size != 1) {
      check_batch(std::ssize(*places), origin(), grid.outer.size, grid.array.title());
      for (std::int64_t b = 0; b < grid.outer.size; ++b) (*places)[b] = {.len = (*places)[b].len, .outer = b};
    }
    for (std::size_t b = 0; places && b < places->size(); ++b) {
      const std::int64_t end = (*places)[b].start + (*places)[b].len;
      if (end <= grid.token.size) continue;
      reject("according to {}, request {} ends at token {}, but {} has only {}", origin(), b,
             with_commas(end), grid.array.title(), with_commas(grid.token.size));
    }
    return places;
  }
};

/// Takes a request's pages from the entries of `table` at `first`, `first + step` and so on.
void take_pages(const Array& table, std::int64_t first, std::int64_t step, std::int64_t width, const Grid& k,
                std::size_t request, Place& place) {
  if (!table.storage.is_integer() && !table.storage.is_floating())
    reject("{} must hold page ids, not {}", table.name, table.storage.name());
  const std::int64_t needed = ceil_div(place.len, k.token.size);
  if (needed > width) {
    reject("request {} has {}, which take {} of {} tokens, but {} lists {}", request,
           counted(place.len, "key"), counted(needed, "page"), k.token.size, table.title(), width);
  }
  const Bytes entries = table.bytes();
  place = {.len = place.len};
  for (std::int64_t i = 0; i < needed; ++i) {
    const double id = table.storage.read(entries.data() + (first + i * step) * table.storage.bytes);
    if (!(id >= 0 && id < std::min<double>(k.outer.size, INT32_MAX)) || id != std::floor(id)) {
      reject("{} has {} for page {} of request {}, but {} has {}", table.name, id, i, request,
             k.array.title(), counted(k.outer.size, "page"));
    }
    place.pages.push_back(static_cast<std::int32_t>(id));
  }
}

/// Reads a flat page table, as on TPUs. sglang-jax finds a request's first page from its offset in keys.
Places flat_table_places(const Array& table, Places places, const Side& side, Notes& notes) {
  const std::int64_t page_size = side.grid.token.size;
  const std::int64_t batch = std::ssize(places);
  Counts starts{0};
  for (const Place& place : places)
    starts.push_back(saturating_sum(starts.back(), ceil_div(place.len, page_size)));
  if (side.offsets != nullptr) {
    starts = counts_of(*side.offsets);
    for (std::int64_t& start : starts) start = ceil_div(start, page_size);
    add_note(notes, "{} is taken to say where each request starts in {}, as in sglang-jax",
             side.offsets->name, table.name);
  } else if (starts.back() != table.count()) {
    reject(
        "{} does not say where each of the {} starts; save it as [requests, width], or add cu_kv_lens with "
        "their offsets in keys",
        table.title(), counted(batch, "request"));
  }
  for (std::size_t b = 0; b < places.size(); ++b) {
    const std::int64_t width = std::max<std::int64_t>(std::min(starts[b + 1], table.count()) - starts[b], 0);
    take_pages(table, starts[b], 1, width, side.grid, b, places[b]);
  }
  return places;
}

/// Reads a page table with a row for each request. If `chosen` is not null, it gives each request's row.
Places dense_table_places(const Array& table, const Array* chosen, Places places, const Side& side) {
  if (table.rank() != 2 && !(table.rank() == 1 && places.size() == 1))
    throw Error(table.title() + " must have a row for each request");
  const std::int64_t height = table.rank() == 2 ? table.shape[0] : 1;
  const Counts rows = chosen != nullptr ? counts_of(*chosen) : Counts();
  check_batch(chosen != nullptr ? std::ssize(rows) : height, (chosen != nullptr ? *chosen : table).title(),
              std::ssize(places), side.origin());
  for (std::size_t b = 0; b < places.size(); ++b) {
    const std::int64_t row = rows.empty() ? static_cast<std::int64_t>(b) : rows[b];
    if (row >= height) reject("request {} has row {}, which {} lacks", b, row, table.title());
    take_pages(table, row * table.strides[0], table.strides.back(), table.shape.back(), side.grid, b,
               places[b]);
  }
  return places;
}

/// Reads a page table in CSR form: FlashInfer's pages, or SGLang's slot for each token.
Places csr_places(const TensorsByRole& tensors, const Array& indices, const Side& side) {
  const Array* offsets = tensors.find(Role::kv_indptr);
  const Array* last = tensors.find(Role::kv_last_page_len);
  if (offsets == nullptr || indices.rank() != 1)
    throw Error(indices.name + " must be a list, and needs kv_indptr");
  const std::int64_t page_size = side.grid.token.size;
  const Places rows = between_offsets(*offsets);
  std::optional<Places> places = side.stated();
  if (!places) {
    if (last == nullptr && page_size > 1) throw Error(indices.name + " needs kv_last_page_len, or --kv-lens");
    const Counts ends = last != nullptr ? counts_of(*last) : Counts(rows.size(), 1);
    if (last != nullptr) check_batch(std::ssize(ends), last->name, std::ssize(rows), offsets->name);
    places = Places(rows.size());
    for (std::size_t b = 0; b < rows.size(); ++b)
      (*places)[b].len = rows[b].len == 0 ? 0 : saturating_product({rows[b].len - 1, page_size}) + ends[b];
  }
  check_batch(std::ssize(*places), side.origin(), std::ssize(rows), offsets->name);
  for (std::size_t b = 0; b < rows.size(); ++b) {
    if (rows[b].start + rows[b].len > indices.count())
      reject("{} runs past the end of {}", offsets->name, indices.title());
    take_pages(indices, rows[b].start, 1, rows[b].len, side.grid, b, (*places)[b]);
  }
  return *std::move(places);
}

Places paged_places(const TensorsByRole& tensors, const Side& side, Notes& notes) {
  const Array* table = tensors.find(Role::block_table);
  const Array& entries = table != nullptr ? *table : tensors.inputs.at(Role::kv_indices);
  if (entries.count() > 16 * limits::kTableEntries)
    reject("{} is past the limit of {} entries", entries.title(), with_commas(16 * limits::kTableEntries));
  if (side.grid.token.size == 0) throw Error(side.grid.array.title() + " has pages without slots");
  // SGLang's lengths include the new keys, but its list of slots does not, so the lengths are ignored.
  const bool by_slots = tensors.has(Role::k_extend) && side.grid.token.size == 1;
  if (table == nullptr) return csr_places(tensors, entries.packed(), by_slots ? Side{side.grid} : side);
  std::optional<Places> places = side.stated();
  if (!places)
    reject("has {}, but no seqused_k with the KV length of each request; give --kv-lens", table->name);
  if (table->rank() == 1 && places->size() > 1)
    return flat_table_places(table->packed(), *std::move(places), side, notes);
  const Role rows = tensors.has(Role::cache_batch_idx) ? Role::cache_batch_idx : Role::table_rows;
  return dense_table_places(*table, tensors.find(rows), *std::move(places), side);
}

/// Gives each request the entry of a dense cache's batch that `chosen` names.
Places chosen_places(const Array& chosen, const Side& side) {
  const Counts entries = counts_of(chosen);
  const Grid& k = side.grid;
  Places places = side.stated().value_or(Places(entries.size(), {.len = k.token.size}));
  check_batch(std::ssize(entries), chosen.name, std::ssize(places), side.origin());
  for (std::size_t b = 0; b < places.size(); ++b) {
    if (entries[b] >= k.outer.size)
      reject("{} has {} for request {}, which {} lacks", chosen.name, entries[b], b, k.array.title());
    if (places[b].len > k.token.size) {
      reject("according to {}, request {} ends at token {}, but {} has only {}", side.origin(), b,
             with_commas(places[b].len), k.array.title(), with_commas(k.token.size));
    }
    places[b] = {.len = places[b].len, .outer = entries[b]};
  }
  return places;
}

std::optional<Places> key_places(const TensorsByRole& tensors, const Side& side, Notes& notes) {
  const Array* chosen = tensors.find(Role::cache_batch_idx);
  const Array* table = tensors.find(Role::block_table);
  if (chosen != nullptr && !side.grid.is_dense() && (table == nullptr || table->rank() != 2))
    throw Error(chosen->name + " needs a dense cache, or a block_table with a row for each cache");
  if (tensors.is_paged()) return paged_places(tensors, side, notes);
  return chosen != nullptr ? chosen_places(*chosen, side) : side.places();
}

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
