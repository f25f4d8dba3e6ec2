// A model of block tables in each form. It shares no code with the kernel library that it checks.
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

/// This has the members of all three forms, and each form leaves some of them empty.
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

/// A location in a table, as kernels::TableFault reports it.
struct Place {
  TableField field = TableField::entries;
  std::int64_t index = -1;
  std::int64_t request = -1;
};

/// Returns a name such as "indices[7]".
std::string name_of(const Place& place);

/// Builds the call's table, with junk in every unused entry. Form::tokens needs a page size of 1.
Table draw_table(Choices& choices, Form form, const Call& call);

/// Changes one number, or the size of one array. The table may stay valid.
Place edit_table(Choices& choices, Table& table);

struct Meaning {
  std::vector<Place> wrong;    ///< Every place that breaks a rule.
  std::vector<Numbers> pages;  ///< Each request's pages, if nothing is wrong.
  Numbers kv_lens;
};

Meaning meaning_of(const Table& table);

std::string describe(const Table& table);

}  // namespace attnfuzz::fuzz
