#include "recording/attention/lists.hpp"

#include <cmath>
#include <unordered_map>
#include <utility>

#include "oracle/attention/geometry.hpp"
#include "problem/attention/option_features.hpp"
#include "problem/attention/validate.hpp"
#include "recording/attention/arrangement.hpp"
#include "recording/unknown.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::recording {
namespace {

/// The gathered keys are copied, and a copy past this size would fill a disk.
constexpr std::int64_t kMostGatheredElements = std::int64_t{1} << 32;

void check_holds_indices(const Array& array) {
  // Short lists that were saved as metadata arrive as fp64.
  if (!array.storage.is_integer() && array.storage != Storage::named("float64"))
    reject("{} must hold integers, not {}", array.name, array.storage.name());
}

Grid entry_grid(const Array& indices, const Arrangement& call, const ListBlock& block) {
  check_holds_indices(indices);
  if (indices.rank() < 2) throw Error(indices.title() + " must have a list of keys for each row");
  const Extent width{indices.last_size()};
  check_limit(width.size, limits::kLength, "entries in a list");
  const Grid& q = call.q;
  if (block.rows == 1) {
    if (auto grid = fitted(indices, "bsd", {.outer = q.outer, .token = q.token, .column = width}))
      return *std::move(grid);
  }
  const Extent batch{std::ssize(call.lengths.q)};
  const std::int64_t longest = longest_of(call.lengths.q);
  Extent lists;
  for (const std::int64_t rows : {longest, q.is_dense() ? q.token.size : longest}) {
    lists.size = ceil_div(rows, block.rows);
    if (auto grid = fitted(indices, "bsd", {.outer = batch, .token = lists, .column = width})) {
      grid->by_request = true;
      return *std::move(grid);
    }
  }
  const bool is_packed = !q.is_dense() && block == ListBlock{};
  reject("{} must be {}, with one list that all heads share for each {} of {} (--block-rows)",
         indices.title(),
         shape_text(is_packed ? Shape{q.token.size, width.size} : Shape{batch.size, lists.size, width.size}),
         block.rows == 1 ? "row" : counted(block.rows, "row"), q.array.title());
}

Grid list_length_grid(const Array& lengths, const Grid& entries) {
  check_holds_indices(lengths);
  for (const Extent& lists : {entries.token, Extent{}}) {
    if (auto grid = fitted(lengths, "bs", {.outer = entries.outer, .token = lists})) return *std::move(grid);
  }
  reject("{} must have a number for each list of {}, or for each entry of its batch", lengths.title(),
         entries.array.title());
}

/// Finds the keys of one row after another, with the requests in order.
class ListReader {
 public:
  ListReader(const Arrangement& call, const RecordedLists& lists, const Settings& settings,
             const Options& options)
      : call_(call),
        lists_(lists),
        options_(options),
        has_masks_(options.causal || !(features_used(options) & kPositionalFeatures).empty()),
        has_slots_(lists.block == ListBlock{} && !call.k.is_dense() &&
                   settings.index_kind != IndexKind::positions),
        skips_any_(settings.skipped_indices.value_or(has_slots_ && call.paged
                                                         ? SkippedIndices::minus_one
                                                         : SkippedIndices::any) == SkippedIndices::any) {
    const std::string& name = lists.entries.array.name;
    if (settings.index_kind == IndexKind::slots && !has_slots_)
      reject("{} cannot hold slots of a dense K, or of blocks (--index-kind)", name);
    if (call.paged && !lists.has_table && (has_masks_ || !has_slots_)) {
      reject("{} needs the positions of its keys for {}, but there is no block_table", name,
             has_masks_ ? "the causal mask, window or chunks" : "entries that are not slots");
    }
  }

  bool has_slots() const { return has_slots_; }
  bool has_hidden_keys() const { return has_hidden_keys_; }
  /// The number of skipped entries other than -1.
  std::int64_t out_of_range() const { return out_of_range_; }

  Place keys_of(std::int64_t request, std::int64_t row) {
    const Place& rows = call_.lengths.q[request];
    const Place& own = call_.lengths.kv[request];
    const Grid& entries = lists_.entries;
    const std::int64_t outer = entries.by_request ? request : rows.outer;
    const std::int64_t list = entries.by_request ? row / lists_.block.rows : rows.start + row;
    const auto read = [&](const Grid& grid, std::int64_t entry) {
      const std::int64_t at =
          outer * grid.outer.stride + list * grid.token.stride + entry * grid.column.stride;
      return grid.array.storage.read(grid.array.bytes().data() + at * grid.array.storage.bytes);
    };
    const auto width = static_cast<double>(entries.column.size);
    const double length = lists_.lengths ? read(*lists_.lengths, 0) : width;
    if (lists_.lengths && (!(length >= 0 && length <= width) || length != std::floor(length))) {
      reject("{} has {} for row {} of request {}, but must be from 0 to {}", lists_.lengths->array.name,
             length, row, request, width);
    }
    const oracle::KeyRange seen = oracle::visible(options_, {rows.len, own.len}, row);
    const std::int64_t size = lists_.block.keys;
    const std::int64_t page_size = call_.k.token.size;
    const std::int64_t end = has_slots_ ? call_.k.outer.size * page_size : ceil_div(own.len, size);
    KeyList edited{.length = static_cast<int>(length)};
    if (lists_.edit != nullptr) {
      for (std::int64_t i = 0; i < entries.column.size; ++i) {
        const double entry = read(entries, i);
        const bool is_key = entry >= 0 && entry < static_cast<double>(std::min<std::int64_t>(end, INT32_MAX));
        edited.entries.push_back(is_key ? static_cast<int>(entry) : KeyList::kInvalid);
      }
      lists_.edit(edited);
    }
    Place keys;
    for (int i = 0; i < edited.length; ++i) {
      const double entry = lists_.edit != nullptr ? edited.entries[i] : read(entries, i);
      const bool is_whole = entry == std::floor(entry);
      if (!is_whole || entry < 0 || entry >= static_cast<double>(end)) {
        out_of_range_ += entry == -1 ? 0 : 1;
        if (entry == -1 || (skips_any_ && is_whole)) continue;
        reject(
            "{} has {} in entry {} for row {} of request {}, but must be -1 or from 0 to {}; if the kernel "
            "skips such entries, give --skipped-indices any",
            entries.array.name, entry, i, row, request, end - 1);
      }
      const auto index = static_cast<std::int64_t>(entry);
      if (has_slots_ && !has_masks_) {
        keys.slots.push_back(index);
        continue;
      }
      const std::int64_t first = has_slots_ ? position_of(request, index) : index * size;
      for (std::int64_t key = first; key < std::min(first + size, own.len); ++key) {
        if (key < seen.begin || key >= seen.end) {
          has_hidden_keys_ = true;
          continue;
        }
        const auto [page, slot] = own.locate(call_.k, key);
        keys.slots.push_back(page * page_size + slot);
      }
      check_limit(std::ssize(keys.slots), limits::kLength, "keys in a list");
    }
    keys.len = std::ssize(keys.slots);
    return keys;
  }

 private:
  /// Returns the position in its request of the key in a slot.
  std::int64_t position_of(std::int64_t request, std::int64_t slot) {
    const Place& own = call_.lengths.kv[request];
    const std::int64_t page_size = call_.k.token.size;
    std::int64_t position = slot - own.start;
    if (call_.paged) {
      if (std::exchange(indexed_request_, request) != request) {
        page_numbers_.clear();
        for (std::int64_t i = 0; i < std::ssize(own.pages); ++i) page_numbers_[own.pages[i]] = i;
      }
      const auto found = page_numbers_.find(slot / page_size);
      position = found == page_numbers_.end() ? -1 : found->second * page_size + slot % page_size;
    }
    if (position >= 0 && position < own.len) return position;
    reject(
        "{} names slot {}, which holds no key of request {}, so the mask has no position for it "
        "(--index-kind)",
        lists_.entries.array.name, slot, request);
  }

  const Arrangement& call_;
  const RecordedLists& lists_;
  const Options& options_;
  bool has_masks_;
  bool has_slots_;
  bool skips_any_;
  bool has_hidden_keys_ = false;
  std::int64_t out_of_range_ = 0;
  std::int64_t indexed_request_ = -1;
  std::unordered_map<std::int64_t, std::int64_t> page_numbers_;  ///< By page id, for that request.
};

}  // namespace

bool is_pool_of_slots(const TensorsByRole& tensors, const Settings& settings) {
  if (!tensors.has(Role::indices) || tensors.has_table() || tensors.has(Role::cache_batch_idx)) return false;
  const Array& cache = tensors.inputs.at(tensors.has(Role::k) ? Role::k : Role::kv);
  const Array& q = tensors.inputs.at(Role::q);
  if (!settings.kv_layout.empty())
    return layout_letters("kv_layout", settings.kv_layout, cache.rank()).find('p') != std::string::npos;
  if (cache.rank() < 4) return false;
  if (q.rank() < 4) return true;
  if (!has_word(cache.name, "cache kcache pages blocked")) return cache.shape[0] > q.shape[0];
  if (!tensors.has(Role::v) || cache.shape[0] != q.shape[0]) return true;
  reject("{} can be a pool of pages or a dense cache; give --kv-layout pshd or --kv-layout bshd",
         cache.title());
}

std::optional<RecordedLists> find_lists(const TensorsByRole& tensors, const Settings& settings,
                                        const Arrangement& call) {
  const Array* indices = tensors.find(Role::indices);
  const Array* lengths = tensors.find(Role::topk_length);
  if (indices == nullptr) {
    if (lengths == nullptr && settings.list_block == ListBlock{}) return std::nullopt;
    reject("has {}, but no indices; give --tensor indices=NAME",
           lengths != nullptr ? lengths->name : "block_rows or block_keys");
  }
  for (const Role role : {Role::alibi_slopes, Role::mask, Role::bias, Role::tree_mask, Role::k_extend,
                          Role::k_new, Role::cache_leftpad}) {
    if (const Array* other = tensors.find(role)) reject_unmodelled(other->name, " beside lists of keys");
  }
  if (settings.options.temperature_len > 0) reject_unmodelled("temperature_len", " beside lists of keys");
  RecordedLists lists{entry_grid(*indices, call, settings.list_block), std::nullopt, settings.list_block,
                      tensors.has_table()};
  if (lengths != nullptr) lists.lengths = list_length_grid(*lengths, lists.entries);
  return lists;
}

bool has_two_index_kinds(const Arrangement& call) {
  return call.lists && call.lists->block == ListBlock{} && !call.k.is_dense() &&
         (call.paged ? call.lists->has_table : call.lengths.kv.size() > 1);
}

GatheredRows gather_rows(const Arrangement& call, const Settings& settings, const Options& options,
                         std::optional<std::int64_t> sample, Notes& notes) {
  const RecordedLists& lists = call.lists.value();
  ListReader reader(call, lists, settings, options);
  if (!settings.index_kind && reader.has_slots() && (call.paged || has_two_index_kinds(call))) {
    add_note(notes, "{} is taken to hold slots of {}, and not positions within a request (--index-kind)",
             lists.entries.array.name, call.k.array.name);
  }
  const std::int64_t all = total_length(call.lengths.q);
  const std::int64_t count = std::min(sample.value_or(all), all);
  check_limit(count, limits::kRequests, "rows with lists (--rows)");
  const std::int64_t per_key =
      call.k.head.size * (call.k.column.size + (call.v_in_k ? 0 : call.v.column.size));
  GatheredRows gathered;
  std::int64_t request = 0;
  std::int64_t before = 0;
  std::int64_t elements = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t index = count == 1 ? all - 1 : i * (all - 1) / (count - 1);
    while (index >= before + call.lengths.q[request].len) before += call.lengths.q[request++].len;
    const Place& rows = call.lengths.q[request];
    const std::int64_t row = index - before;
    gathered.origins.push_back({request, row});
    gathered.lengths.q.push_back({.len = 1, .outer = rows.outer, .start = rows.start + row});
    const Place& keys = gathered.lengths.kv.emplace_back(reader.keys_of(request, row));
    // Each key's slot is kept too, and takes as much room as a few elements.
    elements += keys.len * std::max<std::int64_t>(per_key, 64);
    if (elements > kMostGatheredElements)
      throw Error("the listed keys of all rows are past the limit of 2^32 elements; give --rows 100");
  }
  if (reader.out_of_range() > 0 && !settings.skipped_indices) {
    const std::string& name = lists.entries.array.name;
    if (elements == 0) {
      reject(
          "{} names no key of {}, because its entries are out of range; if the kernel skips such entries, "
          "give --skipped-indices any",
          name, call.k.array.title());
    }
    add_note(notes,
             "{} has {} out of range, which the kernel is taken to skip as FlashMLA's prefill does "
             "(--skipped-indices)",
             name, reader.out_of_range() == 1 ? "1 entry" : with_commas(reader.out_of_range()) + " entries");
  }
  gathered.do_masks_hide_keys = reader.has_hidden_keys();
  return gathered;
}

}  // namespace attnfuzz::recording
