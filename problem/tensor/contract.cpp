#include "problem/tensor/contract.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "support/members.hpp"

namespace attnfuzz {

bool Sizes::has(int size) const {
  if (!listed.empty()) return std::binary_search(listed.begin(), listed.end(), size);
  return size > 0 && size <= max && size % multiple_of == 0;
}

int Sizes::nearest(int size) const {
  if (listed.empty())
    return std::clamp((size + (multiple_of - 1) / 2) / multiple_of, 1, max / multiple_of) * multiple_of;
  return *std::min_element(listed.begin(), listed.end(),
                           [&](int a, int b) { return std::abs(a - size) < std::abs(b - size); });
}

void sizes_member(Members& m, const char* key, Sizes& sizes, int limit, bool is_written) {
  const auto read = [&](const Field& field) {
    sizes.multiple_of = 1;
    if (field.is_object()) {
      field.expect_keys({"multiple_of", "max"});
      if (const auto max = field.find("max")) sizes.max = static_cast<int>(max->integer(1, limit));
      if (const auto step = field.find("multiple_of"))
        sizes.multiple_of = static_cast<int>(step->integer(1, sizes.max));
      return;
    }
    if (field.size() == 0) field.refuse("must list at least one size");
    for (std::size_t i = 0; i < field.size(); ++i)
      sizes.listed.push_back(static_cast<int>(field.at(i).integer(1, limit)));
    std::sort(sizes.listed.begin(), sizes.listed.end());
  };
  m.custom(key, read, [&] {
    if (!is_written) return Json();
    return sizes.listed.empty() ? Json{{"multiple_of", sizes.multiple_of}, {"max", sizes.max}}
                                : json_of(sizes.listed);
  });
}

void memory_members(Members& m, TensorContract& contract) {
  m.number("max_work", contract.max_work, INT64_MAX, 1, INT64_MAX);
  for (const auto& [key, bytes] :
       {std::pair{"alignment", &contract.alignment}, {"index_alignment", &contract.index_alignment}}) {
    m.number(key, *bytes, 16, 1, 256);
    if (m.source() != nullptr && !std::has_single_bit(static_cast<unsigned>(*bytes)))
      m.source()->at(key).refuse("must be a power of two");
  }
  m("strided_columns", contract.strided_columns);
}

void shared_members(Members& m, TensorContract& contract) {
  memory_members(m, contract);
  m("strided_lse", contract.strided_lse);
  m("lse_base", contract.conventions.lse_base);
  m("empty_lse", contract.conventions.empty_lse);
}

Violation stride_violation(const TensorContract& contract, std::string_view name, const Geometry& geometry,
                           int element_bytes) {
  if (!contract.strided_columns && geometry.strides[Axis::column] > 1) return "\"strided_columns\" is false";
  const auto is_aligned = [&](std::int64_t elements) {
    return elements * element_bytes % contract.alignment == 0;
  };
  const auto has_aligned_stride = [&](Axis axis) {
    return axis == Axis::column || is_aligned(geometry.strides[axis]);
  };
  if (is_aligned(geometry.offset) && std::ranges::all_of(geometry.axes, has_aligned_stride))
    return std::nullopt;
  return fmt::format("\"alignment\" is {} bytes, and {} is not aligned to that", contract.alignment, name);
}

void exclude_types_and_sizes(const TensorContract& stated, const TensorContract& found,
                             Exclusions& excluded) {
  excluded.side(stated.unstated.has(Probed::dtypes)).dtypes = kWideDtypes - found.dtypes;
  // Probing tries all of these sizes.
  excluded.side(stated.unstated.has(Probed::head_dims)).head_sizes =
      found.head_dims.lacking({32, 64, 80, 96, 128, 192, 256});
}

}  // namespace attnfuzz
