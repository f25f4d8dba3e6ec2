// The JSON form of a scaled format, which is a name or an object.
#include <fmt/format.h>

#include "problem/tensor/contract.hpp"
#include "problem/tensor/scaled_format.hpp"
#include "support/members.hpp"

namespace attnfuzz {
namespace {

Members::List parts_of(ScaledFormat& format) {
  return [&format](Members& m) {
    m.required("code", format.code);
    m.number("block", format.block, 0, 0, limits::kHeadSize);
    m.required("scale", format.scale);
    m("place", format.place);
    m.number("wide_columns", format.wide_columns, 0, 0, limits::kHeadSize);
    m("powers_of_two", format.powers_of_two);
    m("has_descale", format.has_descale);
  };
}

const char* name_in_table(const ScaledFormat& format) {
  const auto named = std::ranges::find(kNamedFormats, format, &NamedFormat::format);
  return named != kNamedFormats.end() ? named->name : nullptr;
}

Json format_json(ScaledFormat format) {
  const char* name = name_in_table(format);
  return name != nullptr ? Json(name) : Members::write(parts_of(format));
}

}  // namespace

std::string text_of(const ScaledFormat& format) {
  if (const char* name = name_in_table(format)) return name;
  return fmt::format("{} with {} scales for {} ({})", name_of(format.code), name_of(format.scale),
                     format.block > 0 ? fmt::format("blocks of {}", format.block) : "whole heads",
                     name_of(format.place));
}

ScaledFormat read_format(const Field& field) {
  ScaledFormat format;
  if (field.is_object()) {
    Members::read(field, parts_of(format));
    return format;
  }
  std::array<const char*, kNamedFormats.size()> known{};
  std::ranges::transform(kNamedFormats, known.begin(), &NamedFormat::name);
  return kNamedFormats.at(field.choice(known)).format;
}

void format_member(Members& m, const char* key, ScaledFormat& format) {
  if (m.source() != nullptr) m.source()->at(key);
  m.custom(
      key, [&](const Field& field) { format = read_format(field); }, [&] { return format_json(format); });
}

void formats_member(Members& m, const char* key, std::vector<ScaledFormat>& formats) {
  const auto read = [&](const Field& list) {
    for (std::size_t i = 0; i < list.size(); ++i) formats.push_back(read_format(list.at(i)));
  };
  m.custom(key, read, [&] {
    Json list;
    for (const ScaledFormat& format : formats) list.push_back(format_json(format));
    return list;
  });
}

}  // namespace attnfuzz
