#include "recording/attention/key_places.hpp"

#include <algorithm>
#include <cmath>

#include "problem/attention/validate.hpp"
#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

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

}  // namespace

std::optional<Places> key_places(const TensorsByRole& tensors, const Side& side, Notes& notes) {
  const Array* chosen = tensors.find(Role::cache_batch_idx);
  const Array* table = tensors.find(Role::block_table);
  if (chosen != nullptr && !side.grid.is_dense() && (table == nullptr || table->rank() != 2))
    throw Error(chosen->name + " needs a dense cache, or a block_table with a row for each cache");
  if (tensors.is_paged()) return paged_places(tensors, side, notes);
  return chosen != nullptr ? chosen_places(*chosen, side) : side.places();
}

}  // namespace attnfuzz::recording
