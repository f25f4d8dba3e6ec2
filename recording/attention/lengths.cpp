#include "recording/attention/lengths.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "problem/attention/validate.hpp"
#include "support/saturating.hpp"
#include "support/words.hpp"

namespace attnfuzz::recording {
namespace {

using Counts = std::vector<std::int64_t>;

/// FlashAttention's names for the keys' lengths. They never count rows, and one number holds for every
/// request.
constexpr std::string_view kFlashLengths = "cache_seqlens seqused_k";

/// Lengths or offsets, one for each request.
Counts counts_of(const Array& array) {
  if (array.squeezed().rank() > 1) throw Error(array.title() + " must be a list");
  Counts counts;
  for (const double value : array.values(limits::kRequests + 1)) {
    if (!(value >= 0 && value < 0x1p40) || value != std::floor(value))
      throw Error(fmt::format("{}[{}] is {}, which is no length", array.name, counts.size(), value));
    counts.push_back(static_cast<std::int64_t>(value));
  }
  return counts;
}

Places between_offsets(const Array& array) {
  const Counts starts = counts_of(array);
  if (starts.empty() || starts.front() != 0) {
    throw Error(array.name +
                " must start with 0 and have one entry more than there are requests; lengths go in "
                "--q-lens and --kv-lens");
  }
  Places places;
  for (std::size_t i = 1; i < starts.size(); ++i) {
    if (starts[i] < starts[i - 1])
      throw Error(fmt::format("{} falls from {} to {} at entry {}", array.name, starts[i - 1], starts[i], i));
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
    throw Error(fmt::format("{} is for {}, but {} is for {}", name, counted(has, "request"), other,
                            with_commas(wanted)));
}

/// What the file says of Q's lengths, or of K's.
struct Side {
  const Grid& grid;
  const Array* offsets;
  const Array* lengths;

  std::string origin() const {
    return lengths != nullptr ? lengths->name : offsets != nullptr ? offsets->name : grid.array.title();
  }

  /// As if packed.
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

  /// Unset for a packed tensor of which nothing is said.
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
      throw Error(fmt::format("by {}, request {} ends at token {}, but {} has {}", origin(), b,
                              with_commas(end), grid.array.title(), with_commas(grid.token.size)));
    }
    return places;
  }
};

/// Takes a request's pages from the entries of `table` at `first`, `first + step` and so on.
void take_pages(const Array& table, std::int64_t first, std::int64_t step, std::int64_t width, const Grid& k,
                std::size_t request, Place& place) {
  if (!table.storage.is_integer() && !table.storage.is_floating())
    throw Error(fmt::format("{} must hold page ids, not {}", table.name, table.storage.name()));
  const std::int64_t needed = ceil_div(place.len, k.token.size);
  if (needed > width) {
    throw Error(fmt::format("request {} has {}, which take {} of {}, but {} lists {}", request,
                            counted(place.len, "key"), counted(needed, "page"), k.token.size, table.title(),
                            width));
  }
  const Bytes entries = table.bytes();
  place = {.len = place.len};
  for (std::int64_t i = 0; i < needed; ++i) {
    const double id = table.storage.read(entries.data() + (first + i * step) * table.storage.bytes);
    if (!(id >= 0 && id < std::min<double>(k.outer.size, INT32_MAX)) || id != std::floor(id)) {
      throw Error(fmt::format("{} has {} for page {} of request {}, but {} has {}", table.name, id, i,
                              request, k.array.title(), counted(k.outer.size, "page")));
    }
    place.pages.push_back(static_cast<std::int32_t>(id));
  }
}

/// All requests' pages in one list, as on TPUs. sglang-jax finds a request's first by its offset in keys.
Places flat_table_places(const Array& table, Places places, const Side& side, Notes& notes) {
  const std::int64_t page_size = side.grid.token.size;
  const std::int64_t batch = std::ssize(places);
  Counts starts{0};
  for (const Place& place : places)
    starts.push_back(saturating_sum(starts.back(), ceil_div(place.len, page_size)));
  if (side.offsets != nullptr) {
    starts = counts_of(*side.offsets);
    for (std::int64_t& start : starts) start = ceil_div(start, page_size);
    notes.push_back(fmt::format("{} is taken to say where each request starts in {}, as in sglang-jax",
                                side.offsets->name, table.name));
  } else if (starts.back() != table.count()) {
    throw Error(fmt::format(
        "{} does not say where each of the {} starts; save it as [requests, width], or add cu_kv_lens with "
        "their offsets in keys",
        table.title(), counted(batch, "request")));
  }
  for (std::size_t b = 0; b < places.size(); ++b) {
    const std::int64_t width = std::max<std::int64_t>(std::min(starts[b + 1], table.count()) - starts[b], 0);
    take_pages(table, starts[b], 1, width, side.grid, b, places[b]);
  }
  return places;
}

/// `chosen` says which row each request has, if they are not simply in order.
Places dense_table_places(const Array& table, const Array* chosen, Places places, const Side& side) {
  if (table.rank() != 2 && !(table.rank() == 1 && places.size() == 1))
    throw Error(table.title() + " must have a row for each request");
  const std::int64_t height = table.rank() == 2 ? table.shape[0] : 1;
  const Counts rows = chosen != nullptr ? counts_of(*chosen) : Counts();
  check_batch(chosen != nullptr ? std::ssize(rows) : height, (chosen != nullptr ? *chosen : table).title(),
              std::ssize(places), side.origin());
  for (std::size_t b = 0; b < places.size(); ++b) {
    const std::int64_t row = rows.empty() ? static_cast<std::int64_t>(b) : rows[b];
    if (row >= height)
      throw Error(fmt::format("request {} has row {}, which {} lacks", b, row, table.title()));
    take_pages(table, row * table.strides[0], table.strides.back(), table.shape.back(), side.grid, b,
               places[b]);
  }
  return places;
}

/// FlashInfer's table, or SGLang's slot for each token.
Places csr_places(const TensorsByRole& cast, const Array& indices, const Side& side) {
  const Array* offsets = cast.find(Role::kv_indptr);
  const Array* last = cast.find(Role::kv_last_page_len);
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
      throw Error(fmt::format("{} runs past the end of {}", offsets->name, indices.title()));
    take_pages(indices, rows[b].start, 1, rows[b].len, side.grid, b, (*places)[b]);
  }
  return *std::move(places);
}

Places paged_places(const TensorsByRole& cast, const Side& side, Notes& notes) {
  const Array* table = cast.find(Role::block_table);
  const Array& entries = table != nullptr ? *table : cast.inputs.at(Role::kv_indices);
  if (entries.count() > 16 * limits::kTableEntries)
    throw Error(fmt::format("{} is past the limit of {} entries", entries.title(),
                            with_commas(16 * limits::kTableEntries)));
  if (side.grid.token.size == 0) throw Error(side.grid.array.title() + " has pages without slots");
  // SGLang's lengths count the new keys too, and its slots do not.
  const bool by_slots = cast.find(Role::k_extend) != nullptr && side.grid.token.size == 1;
  if (table == nullptr) return csr_places(cast, entries.packed(), by_slots ? Side{side.grid} : side);
  std::optional<Places> places = side.stated();
  if (!places)
    throw Error(
        fmt::format("has {} but no seqused_k with the keys of each request; give --kv-lens", table->name));
  if (table->rank() == 1 && places->size() > 1)
    return flat_table_places(table->packed(), *std::move(places), side, notes);
  return dense_table_places(*table, cast.find(Role::table_rows), *std::move(places), side);
}

std::int64_t total(const Places& places) {
  std::int64_t sum = 0;
  for (const Place& place : places) sum = saturating_sum(sum, std::min(place.len, kSaturated));
  return sum;
}

Counts lengths_of(const Places& places) {
  Counts lengths;
  for (const Place& place : places) lengths.push_back(place.len);
  return lengths;
}

/// For a packed side of which nothing is said, from the other.
Places inferred(const Grid& grid, const Places& other, bool is_q, Notes& notes) {
  const char* flag = is_q ? "--q-lens" : "--kv-lens";
  if (other.size() == 1) return {{.len = grid.token.size}};
  if (is_q && grid.token.size == std::ssize(other)) {
    notes.emplace_back("no lengths for Q, so each request is taken to have one row (--q-lens)");
    return end_to_end(Counts(other.size(), 1));
  }
  if (grid.token.size != total(other)) {
    throw Error(fmt::format("does not say how {} is cut into its {}; give {}", grid.array.title(),
                            counted(std::ssize(other), "request"), flag));
  }
  notes.push_back(fmt::format("each request is taken to have as many rows as keys ({})", flag));
  return end_to_end(lengths_of(other));
}

}  // namespace

Lengths find_lengths(const TensorsByRole& cast, const Grid& q, const Grid& k, Notes& notes) {
  const auto first_of = [&](std::initializer_list<Role> roles, Role lengths) -> const Array* {
    for (const Role role : roles) {
      const bool overruled = cast.find(lengths) != nullptr && cast.find(lengths)->name.starts_with("--");
      if (cast.find(role) != nullptr && !overruled && !(role == Role::kv_indptr && cast.is_paged()))
        return cast.find(role);
    }
    return nullptr;
  };
  const Side q_side{q, first_of({Role::cu_seqlens_q, Role::cu_seqlens}, Role::q_lens),
                    cast.find(Role::q_lens)};
  Side k_side{k, first_of({Role::cu_seqlens_k, Role::kv_indptr, Role::cu_seqlens}, Role::kv_lens),
              cast.find(Role::kv_lens)};
  if (std::max(q.outer.size, k.is_dense() ? k.outer.size : 0) > limits::kRequests)
    throw Error(fmt::format("has more than the limit of {} requests", with_commas(limits::kRequests)));

  std::optional<Places> rows = q_side.places();
  const bool as_in_flash =
      k_side.lengths != nullptr && is_among(plain_word(k_side.lengths->name), kFlashLengths);
  Array for_each;
  if (as_in_flash && rows && k_side.lengths->count() == 1) {
    for_each = Array::of(k_side.lengths->name, std::vector(rows->size(), k_side.lengths->values(1).front()));
    k_side.lengths = &for_each;
  }
  std::optional<Places> keys = cast.is_paged() ? paged_places(cast, k_side, notes) : k_side.places();
  // PyTorch lets a batch share one K and V.
  if (q.is_dense() && q.outer.size > 1 && k.is_dense() && k.outer.size == 1 && !k_side.stated())
    keys = Places(q.outer.size, keys->front());
  if (!rows && !keys) keys = Places{{.len = k.token.size}};
  if (!q_side.stated() && !k_side.stated() && !cast.is_paged() && (keys ? keys : rows)->size() == 1)
    notes.emplace_back("no lengths, so this is taken to be one request (--q-lens, --kv-lens)");
  if (!rows) rows = inferred(q, *keys, true, notes);
  if (!keys) keys = inferred(k, *rows, false, notes);
  const bool may_count_rows = q.is_dense() && k.is_dense() && q.token.size == k.token.size &&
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
  } else if (const std::int64_t spare = q.outer.size * q.token.size - total(*rows); spare > 0) {
    notes.push_back(fmt::format("{} of {} belong to no request, and are not judged", counted(spare, "row"),
                                q.array.name));
  }
  check_batch(std::ssize(*rows), q_side.origin(), std::ssize(*keys), k_side.origin());
  for (const Places* places : {&*rows, &*keys}) {
    if (std::ranges::any_of(*places, [](const Place& place) { return place.len > limits::kLength; }))
      throw Error(fmt::format("has a request past the limit of {} tokens", with_commas(limits::kLength)));
  }
  return {*std::move(rows), *std::move(keys), may_count_rows && as_in_flash};
}

}  // namespace attnfuzz::recording
