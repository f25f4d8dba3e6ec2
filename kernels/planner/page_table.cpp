#include "attnfuzz/kernels/page_table.hpp"

#include <algorithm>
#include <array>

namespace attnfuzz::kernels {
namespace {

using std::int64_t;
using std::to_string;
using Field = TableFault::Field;
using Fault = std::optional<TableFault>;
using Entries = std::span<const std::int32_t>;

constexpr std::array kFieldNames = {"page_size", "pool",   "width",   "row_gap",       "entries",
                                    "kv_lens",   "indptr", "indices", "last_page_len", "rows"};

struct Place {
  Field field;
  int64_t index = -1;
  int64_t request = -1;
};

TableFault fault_at(Place place, const std::string& complaint) {
  std::string name = kFieldNames[static_cast<std::size_t>(place.field)];
  if (place.index >= 0) name.append("[").append(to_string(place.index)).append("]");
  if (place.request >= 0) name += " of request " + to_string(place.request);
  return {place.field, place.index, place.request, name + " " + complaint};
}

Fault outside(Place place, int64_t value, int64_t low, int64_t high, const char* what_limits = "") {
  if (value >= low && value <= high) return {};
  return fault_at(place, "is " + to_string(value) + ", outside " + to_string(low) + " to " + to_string(high) +
                             what_limits);
}

Fault wrong_size(Field field, Entries entries, int64_t needed) {
  return fault_at({field}, "has size " + to_string(entries.size()) + ", but needs " + to_string(needed));
}

Fault check_pool(PagePool pool) {
  if (Fault fault = outside({Field::page_size}, pool.page_size, 1, INT32_MAX)) return fault;
  return outside({Field::pool}, pool.pages, 0, INT32_MAX);
}

/// Checks `count` page ids from `place` on. The caller must have checked that `ids` holds that many.
Fault check_ids(Place place, Entries ids, int64_t count, int pool) {
  for (const int64_t end = place.index + count; place.index < end; ++place.index) {
    if (ids[place.index] < 0 || ids[place.index] >= pool)
      return fault_at(place, "is " + to_string(ids[place.index]) + ", outside a pool of " + to_string(pool));
  }
  return {};
}

int64_t pages_for(int64_t kv_len, int page_size) { return (kv_len + page_size - 1) / page_size; }

Fault check_indptr(const CsrTable& table) {
  const int64_t requests = std::ssize(table.last_page_len);
  if (std::ssize(table.indptr) != requests + 1) return wrong_size(Field::indptr, table.indptr, requests + 1);
  if (table.indptr[0] != 0)
    return fault_at({Field::indptr, 0}, "is " + to_string(table.indptr[0]) + ", not 0");
  for (int64_t b = 0; b < requests; ++b) {
    if (Fault fault = outside({Field::indptr, b + 1, b}, table.indptr[b + 1], table.indptr[b],
                              std::ssize(table.indices), ", from the entry before it to the end of indices"))
      return fault;
  }
  return {};
}

int64_t kv_len_of(const CsrTable& table, int64_t request, int page_size) {
  const int64_t pages = table.indptr[request + 1] - table.indptr[request];
  return pages == 0 ? 0 : (pages - 1) * page_size + table.last_page_len[request];
}

Fault check_request(const CsrTable& table, int64_t b, PagePool pool) {
  const int64_t pages = table.indptr[b + 1] - table.indptr[b];
  if (pages > 0) {
    if (Fault fault = outside({Field::last_page_len, b, b}, table.last_page_len[b], 1, pool.page_size))
      return fault;
  }
  const int64_t kv_len = kv_len_of(table, b, pool.page_size);
  if (kv_len > INT32_MAX) return fault_at({Field::indptr, b + 1, b}, "takes kv_len past 2^31 - 1");
  if (!table.kv_lens.empty() && table.kv_lens[b] != kv_len)
    return fault_at({Field::kv_lens, b, b},
                    "is " + to_string(table.kv_lens[b]) + ", but the table holds " + to_string(kv_len));
  return check_ids({Field::indices, table.indptr[b], b}, table.indices, pages, pool.pages);
}

int64_t row_start(const TokenTable& table, int64_t request) {
  return (table.rows.empty() ? request : table.rows[request]) * table.width;
}

Fault check_request(const TokenTable& table, int64_t b, int pool_slots) {
  const int kv_len = table.kv_lens[b];
  if (Fault fault = outside({Field::kv_lens, b, b}, kv_len, 0, table.width, ", the table's width"))
    return fault;
  if (kv_len == 0) return {};
  const int64_t rows = std::ssize(table.entries) / table.width;
  if (table.rows.empty()) {
    if (b >= rows) return wrong_size(Field::entries, table.entries, (b + 1) * table.width);
  } else if (Fault fault = outside({Field::rows, b, b}, table.rows[b], 0, rows - 1, ", the table's rows")) {
    return fault;
  }
  return check_ids({Field::entries, row_start(table, b), b}, table.entries, kv_len, pool_slots);
}

/// Request b's ids start at ids[start_of(b)].
template <class StartOf>
ConvertedTable densify(std::vector<std::int32_t> kv_lens, int page_size, Entries ids, StartOf start_of) {
  const int64_t requests = std::ssize(kv_lens);
  const int64_t width = kv_lens.empty() ? 0 : pages_for(std::ranges::max(kv_lens), page_size);
  if (requests * width > kMaxConvertedEntries)
    return {fault_at({Field::width},
                     "is " + to_string(width) + ", which takes the dense table past 2^28 entries")};
  std::vector<std::int32_t> entries(requests * width, -1);
  for (int64_t b = 0; b < requests; ++b) {
    if (kv_lens[b] > 0) std::copy_n(&ids[start_of(b)], pages_for(kv_lens[b], page_size), &entries[b * width]);
  }
  return {{}, std::move(entries), std::move(kv_lens), static_cast<int>(width), page_size};
}

}  // namespace

Fault validate_table(const DenseTable& table, PagePool pool) {
  if (Fault fault = check_pool(pool)) return fault;
  if (Fault fault = outside({Field::width}, table.width, 0, INT32_MAX)) return fault;
  if (Fault fault = outside({Field::row_gap}, table.row_gap, 0, INT32_MAX - table.width)) return fault;
  const int64_t requests = std::ssize(table.kv_lens);
  const int64_t stride = table.width + table.row_gap;
  const int64_t needed = table.width == 0 ? 0 : requests * stride - table.row_gap;
  if (std::ssize(table.entries) < needed) return wrong_size(Field::entries, table.entries, needed);
  const int64_t room = int64_t{table.width} * pool.page_size;
  for (int64_t b = 0; b < requests; ++b) {
    if (Fault fault = outside({Field::kv_lens, b, b}, table.kv_lens[b], 0, room, ", what a row can hold"))
      return fault;
    const int64_t pages = pages_for(table.kv_lens[b], pool.page_size);
    if (Fault fault = check_ids({Field::entries, b * stride, b}, table.entries, pages, pool.pages))
      return fault;
  }
  return {};
}

Fault validate_table(const CsrTable& table, PagePool pool) {
  if (Fault fault = check_pool(pool)) return fault;
  if (Fault fault = check_indptr(table)) return fault;
  const int64_t requests = std::ssize(table.last_page_len);
  if (!table.kv_lens.empty() && std::ssize(table.kv_lens) != requests)
    return wrong_size(Field::kv_lens, table.kv_lens, requests);
  for (int64_t b = 0; b < requests; ++b) {
    if (Fault fault = check_request(table, b, pool)) return fault;
  }
  return {};
}

Fault validate_table(const TokenTable& table, int pool_slots) {
  if (Fault fault = check_pool({1, pool_slots})) return fault;
  if (Fault fault = outside({Field::width}, table.width, 0, INT32_MAX)) return fault;
  const int64_t requests = std::ssize(table.kv_lens);
  if (!table.rows.empty() && std::ssize(table.rows) != requests)
    return wrong_size(Field::rows, table.rows, requests);
  for (int64_t b = 0; b < requests; ++b) {
    if (Fault fault = check_request(table, b, pool_slots)) return fault;
  }
  return {};
}

ConvertedTable to_dense(const CsrTable& table, PagePool pool) {
  if (Fault fault = validate_table(table, pool)) return {std::move(fault)};
  std::vector<std::int32_t> kv_lens(table.last_page_len.size());
  for (int64_t b = 0; b < std::ssize(kv_lens); ++b)
    kv_lens[b] = static_cast<std::int32_t>(kv_len_of(table, b, pool.page_size));
  return densify(std::move(kv_lens), pool.page_size, table.indices,
                 [&](int64_t b) { return table.indptr[b]; });
}

ConvertedTable to_dense(const TokenTable& table, int pool_slots) {
  if (Fault fault = validate_table(table, pool_slots)) return {std::move(fault)};
  return densify({table.kv_lens.begin(), table.kv_lens.end()}, 1, table.entries,
                 [&](int64_t b) { return row_start(table, b); });
}

}  // namespace attnfuzz::kernels
