// Page tables in each form, and what they mean, worked out with none of the library's code.
#pragma once

#include <attnfuzz/kernels/page_table.hpp>
#include <string>
#include <vector>

#include "problem/case.hpp"
#include "properties/choices.hpp"

namespace attnfuzz::fuzz {

enum class Form { dense, csr, tokens };
constexpr auto names(Form) { return std::array{"dense", "csr", "tokens"}; }

using TableField = kernels::TableFault::Field;
using Numbers = std::vector<std::int32_t>;

/// The members of all three forms. Each form leaves some empty.
struct Table {
  Form form = Form::dense;
  int page_size = 1;
  int pool = 0;
  int width = 0;
  int row_gap = 0;
  Numbers entries;
  Numbers kv_lens;
  Numbers indptr;
  Numbers indices;
  Numbers last_page_len;
  Numbers rows;
};

/// As in a TableFault.
struct Place {
  TableField field = TableField::entries;
  std::int64_t index = -1;
  std::int64_t request = -1;
};

/// Such as "indices[7]".
std::string name_of(const Place& place);

/// The call's table, with junk wherever the form allows it. A table of tokens needs pages of one slot.
Table draw_table(Choices& choices, Form form, const Call& call);

/// Changes one number, or the size of one array. The table may stay valid.
Place edit_table(Choices& choices, Table& table);

struct Meaning {
  std::vector<Place> wrong;    ///< Every place that breaks a rule.
  std::vector<Numbers> pages;  ///< Of each request, if nothing is wrong.
  Numbers kv_lens;
};

Meaning meaning_of(const Table& table);

/// A line for each member of the form.
std::string describe(const Table& table);

}  // namespace attnfuzz::fuzz
