// Checks page tables in host memory, which the kernels cannot do. Whatever the tables hold, nothing outside
// the given spans is read. Link attnfuzz::planner, or either kernel library. See docs/reference/planner.md.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace attnfuzz::kernels {

struct PagePool {
  int page_size = 1;
  int pages = 0;
};

/// A row of page ids for each request. Entries past those that its length needs may hold anything.
struct DenseTable {
  std::span<const std::int32_t> entries;  ///< [requests, width + row_gap]; the last row needs no gap.
  std::span<const std::int32_t> kv_lens;  ///< [requests]
  int width = 0;
  int row_gap = 0;
};

/// FlashInfer's format, in which request b has the pages indices[indptr[b]] up to indices[indptr[b + 1]].
struct CsrTable {
  std::span<const std::int32_t> indptr;         ///< [requests + 1], from 0.
  std::span<const std::int32_t> indices;        ///< Those from indptr[requests] on may hold anything.
  std::span<const std::int32_t> last_page_len;  ///< [requests]: 1 to page_size, or anything with no page.
  std::span<const std::int32_t> kv_lens;        ///< Optional: the lengths that the table must imply.
};

/// SGLang's format, with key j of request b in slot entries[rows[b] * width + j]. Other entries are ignored.
struct TokenTable {
  std::span<const std::int32_t> entries;  ///< [any number of rows, width]
  std::span<const std::int32_t> kv_lens;  ///< [requests]
  int width = 0;
  std::span<const std::int32_t> rows;  ///< [requests], optional: without it, request b has row b.
};

/// The first thing found wrong with a table.
struct TableFault {
  enum class Field {
    page_size,
    pool,
    width,
    row_gap,
    entries,
    kv_lens,
    indptr,
    indices,
    last_page_len,
    rows
  };
  Field field = Field::entries;
  std::int64_t index = -1;    ///< The index in that field, or -1 for a scalar or a span of the wrong size.
  std::int64_t request = -1;  ///< The request that the entry belongs to, or -1.
  std::string reason;         ///< Starts with the location, as in "indices[7] of request 2 is 40, ...".
};

[[nodiscard]] std::optional<TableFault> validate_table(const DenseTable& table, PagePool pool);
[[nodiscard]] std::optional<TableFault> validate_table(const CsrTable& table, PagePool pool);
[[nodiscard]] std::optional<TableFault> validate_table(const TokenTable& table, int pool_slots);

/// The contents for Arguments::block_table and Arguments::seqused_k. If `fault` is set, the rest is empty.
struct ConvertedTable {
  std::optional<TableFault> fault;
  std::vector<std::int32_t> entries;  ///< [requests, width], padded with -1.
  std::vector<std::int32_t> kv_lens;
  int width = 0;  ///< The length of the longest row.
  int page_size = 0;
};

/// A small ragged table can expand to a huge dense one, so conversions refuse to make more entries than this.
inline constexpr std::int64_t kMaxConvertedEntries = std::int64_t{1} << 28;

/// Both validate the table first. A TokenTable becomes a table with a page size of 1.
[[nodiscard]] ConvertedTable to_dense(const CsrTable& table, PagePool pool);
[[nodiscard]] ConvertedTable to_dense(const TokenTable& table, int pool_slots);

}  // namespace attnfuzz::kernels
