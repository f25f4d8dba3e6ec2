#include "fuzz/attention/table_model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <numeric>

#include "problem/attention/shapes.hpp"

namespace attnfuzz::fuzz {
namespace {

using enum TableField;
using std::int64_t;

/// Exactly one of `number` and `array` is set.
struct Member {
  TableField field;
  const char* name;
  EnumSet<Form> forms;
  int Table::* number = nullptr;
  Numbers Table::* array = nullptr;
};

constexpr EnumSet<Form> kAllForms{Form::dense, Form::csr, Form::tokens};
constexpr std::array kMembers{
    Member{entries, "entries", {Form::dense, Form::tokens}, nullptr, &Table::entries},
    Member{indices, "indices", {Form::csr}, nullptr, &Table::indices},
    Member{indptr, "indptr", {Form::csr}, nullptr, &Table::indptr},
    Member{last_page_len, "last_page_len", {Form::csr}, nullptr, &Table::last_page_len},
    Member{kv_lens, "kv_lens", kAllForms, nullptr, &Table::kv_lens},
    Member{rows, "rows", {Form::tokens}, nullptr, &Table::rows},
    Member{page_size, "page_size", {Form::dense, Form::csr}, &Table::page_size},
    Member{pool, "pool", kAllForms, &Table::pool},
    Member{width, "width", {Form::dense, Form::tokens}, &Table::width},
    Member{row_gap, "row_gap", {Form::dense}, &Table::row_gap}};

void fill_csr(Choices& choices, const Call& call, int junk, Table& table) {
  table.indptr = {0};
  for (const Request& request : call.requests) {
    table.indices.insert(table.indices.end(), request.pages.begin(), request.pages.end());
    table.indptr.push_back(static_cast<int>(table.indices.size()));
    table.last_page_len.push_back(request.kv_len == 0 ? junk : (request.kv_len - 1) % table.page_size + 1);
  }
  table.indices.resize(table.indices.size() + choices.below(3), junk);
  if (!choices.one_in(2)) table.kv_lens.clear();
}

void fill_rows(Choices& choices, const Call& call, int junk, Table& table) {
  const Paging& paging = *call.placement.paging;
  const bool of_tokens = table.form == Form::tokens;
  table.width = static_cast<int>(extents_of(call).table_width) + (of_tokens ? choices.between(0, 2) : 0);
  table.row_gap = paging.table_pad;
  const bool indirect = of_tokens && choices.one_in(2);
  Numbers row_of(call.requests.size() + (indirect ? choices.below(3) : 0));
  std::iota(row_of.begin(), row_of.end(), 0);
  if (indirect) choices.shuffle(row_of);

  const std::size_t stride = table.width + table.row_gap;
  table.entries.assign(row_of.empty() ? 0 : row_of.size() * stride - table.row_gap, junk);
  for (std::size_t b = 0; b < call.requests.size(); ++b) {
    std::ranges::copy(call.requests[b].pages, table.entries.begin() + row_of[b] * stride);
    if (indirect) table.rows.push_back(row_of[b]);
  }
}

class Reader {
 public:
  explicit Reader(const Table& table) : table_(table) {}

  Meaning read() {
    require(table_.pool >= 0, {pool});
    const bool sound = require(table_.page_size >= 1, {page_size}) && require(table_.width >= 0, {width}) &&
                       require(table_.row_gap >= 0 && table_.row_gap <= INT_MAX - table_.width, {row_gap});
    if (sound && table_.form == Form::dense) read_dense();
    if (sound && table_.form == Form::csr) read_csr();
    if (sound && table_.form == Form::tokens) read_tokens();
    return std::move(meaning_);
  }

 private:
  bool require(bool holds, Place place) {
    if (!holds) meaning_.wrong.push_back(place);
    return holds;
  }

  /// Follows the request's keys from page to page, as a kernel would.
  void read_request(int64_t b, int64_t length, TableField field, const Numbers& ids, int64_t at) {
    Numbers& pages = meaning_.pages.emplace_back();
    meaning_.kv_lens.push_back(static_cast<int>(length));
    for (int64_t key = 0; key < length; key += table_.page_size, ++at) {
      if (!require(at < std::ssize(ids), {field})) return;
      require(ids[at] >= 0 && ids[at] < table_.pool, {field, at, b});
      pages.push_back(ids[at]);
    }
  }

  bool fits_in_row(int64_t b) {
    const int length = table_.kv_lens[b];
    return require(length >= 0 && length <= int64_t{table_.width} * table_.page_size, {kv_lens, b, b});
  }

  void read_dense() {
    for (int64_t b = 0; b < std::ssize(table_.kv_lens); ++b) {
      const int64_t start = b * (table_.width + table_.row_gap);
      require(table_.width == 0 || start + table_.width <= std::ssize(table_.entries), {entries});
      if (fits_in_row(b)) read_request(b, table_.kv_lens[b], entries, table_.entries, start);
    }
  }

  void read_tokens() {
    const bool indirect = !table_.rows.empty();
    if (!require(!indirect || table_.rows.size() == table_.kv_lens.size(), {rows})) return;
    for (int64_t b = 0; b < std::ssize(table_.kv_lens); ++b) {
      if (!fits_in_row(b)) continue;
      const int64_t row = indirect ? table_.rows[b] : b;
      const bool is_there = row >= 0 && (row + 1) * table_.width <= std::ssize(table_.entries);
      if (require(is_there || table_.kv_lens[b] == 0, indirect ? Place{rows, b, b} : Place{entries}))
        read_request(b, table_.kv_lens[b], entries, table_.entries, row * table_.width);
    }
  }

  void read_csr() {
    const std::size_t requests = table_.last_page_len.size();
    const bool has_lengths = !table_.kv_lens.empty();
    if (!require(table_.indptr.size() == requests + 1, {indptr})) return;
    if (!require(!has_lengths || table_.kv_lens.size() == requests, {kv_lens})) return;
    if (!require(table_.indptr[0] == 0, {indptr, 0})) return;
    for (int64_t b = 0; b < static_cast<int64_t>(requests); ++b) {
      const int64_t begin = table_.indptr[b];
      const int64_t end = table_.indptr[b + 1];
      if (!require(begin <= end && end <= std::ssize(table_.indices), {indptr, b + 1, b})) return;
      const int last = table_.last_page_len[b];
      if (!require(begin == end || (last >= 1 && last <= table_.page_size), {last_page_len, b, b})) continue;
      const int64_t length = begin == end ? 0 : (end - begin - 1) * table_.page_size + last;
      if (!require(length <= INT_MAX, {indptr, b + 1, b})) continue;
      require(!has_lengths || table_.kv_lens[b] == length, {kv_lens, b, b});
      read_request(b, length, indices, table_.indices, begin);
    }
  }

  const Table& table_;
  Meaning meaning_;
};

}  // namespace

std::string name_of(const Place& place) {
  const char* name = std::ranges::find(kMembers, place.field, &Member::field)->name;
  return place.index < 0 ? name : fmt::format("{}[{}]", name, place.index);
}

Table draw_table(Choices& choices, Form form, const Call& call) {
  const Paging& paging = *call.placement.paging;
  Table table{form, paging.page_size, paging.pool_pages};
  for (const Request& request : call.requests) table.kv_lens.push_back(request.kv_len);
  const int junk = choices.pick({-1, 0, table.pool, INT_MAX, INT_MIN});
  (form == Form::csr ? fill_csr : fill_rows)(choices, call, junk, table);
  return table;
}

Place edit_table(Choices& choices, Table& table) {
  std::vector<const Member*> lots;
  for (const Member& member : kMembers) {
    if (member.forms.has(table.form)) lots.insert(lots.end(), member.array != nullptr ? 3 : 1, &member);
  }
  const Member& member = *choices.pick(lots);
  const auto change = [&](int& value) {
    const int less = value == INT_MIN ? 0 : value - 1;
    const int more = value == INT_MAX ? 0 : value + 1;
    value =
        choices.pick({-1, table.pool, less, more, 0, table.page_size + 1, table.width * table.page_size + 1,
                      static_cast<int>(table.indices.size()) + 1, 1 << 30, INT_MAX, INT_MIN});
  };
  if (member.array == nullptr) {
    change(table.*member.number);
    return {member.field};
  }
  Numbers& array = table.*member.array;
  if (array.empty() || choices.one_in(8)) {
    array.resize(array.empty() || choices.one_in(2) ? array.size() + 1 : array.size() - 1);
    return {member.field};
  }
  const std::size_t index = choices.below(array.size());
  change(array[index]);
  return {member.field, static_cast<int64_t>(index)};
}

Meaning meaning_of(const Table& table) { return Reader(table).read(); }

std::string describe(const Table& table) {
  std::string text = fmt::format("{} table", attnfuzz::name_of(table.form));
  for (const Member& member : kMembers) {
    if (!member.forms.has(table.form)) continue;
    text += member.array != nullptr
                ? fmt::format("\n{} [{}]", member.name, fmt::join(table.*member.array, ", "))
                : fmt::format("\n{} {}", member.name, table.*member.number);
  }
  return text;
}

}  // namespace attnfuzz::fuzz
