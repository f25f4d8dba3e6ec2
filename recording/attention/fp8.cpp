#include "recording/attention/fp8.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "recording/walk.hpp"

namespace attnfuzz::recording {
namespace {

struct TypedOperand {
  const Grid& grid;
  const Places& places;
  const char* flag;
  const std::optional<OptionValue>& own;    ///< What is said of its type.
  const std::optional<OptionValue>& other;  ///< Of K and V for Q, and the reverse.

  const std::optional<OptionValue>& said() const { return own ? own : other; }
};

Dtype modelled(const Storage& type, const Array& array) {
  if (const auto dtype = type.fp8()) return *dtype;
  throw Error(fmt::format(
      "{} is of {}, and the oracle has only the FP8 types e4m3 (float8_e4m3fn) and e5m2; the fnuz types of "
      "AMD's GPUs give the same bits other values",
      array.name, type.name()));
}

/// ml_dtypes saves e5m2 under a code of its own, and all its other 8-bit types under one.
Dtype type_of_nameless(const TypedOperand& operand, Notes& notes) {
  const std::string& name = operand.grid.array.name;
  walk(operand.grid, operand.places, [&](const std::byte* element) {
    if (!std::isnan(load(Dtype::e4m3, element))) return true;
    throw Error(fmt::format(
        "{} does not name its 8-bit type, and has bits that are NaN in e4m3 but the largest number of "
        "e4m3fnuz; give {} with its type",
        name, operand.flag));
  });
  notes.push_back(fmt::format(
      "{} does not name its 8-bit type, and is read as e4m3, which ml_dtypes calls float8_e4m3fn ({})", name,
      operand.flag));
  return Dtype::e4m3;
}

Dtype type_of_bytes(const TypedOperand& operand, Notes& notes) {
  const Array& array = operand.grid.array;
  const bool nameless = array.storage.kind == Storage::Kind::opaque_byte;
  if (!nameless && !array.storage.is_integer()) {
    const Dtype type = modelled(array.storage, array);
    if (!operand.own || operand.own->fp8() == array.storage) return type;
    throw Error(fmt::format("{} is stored as {}, but {} is \"{}\"; {} settles it", array.name, name_of(type),
                            operand.own->origin, excerpt(operand.own->text), operand.flag));
  }
  if (const auto& said = operand.said()) return modelled(said->fp8().value_or(Storage{}), array);
  if (nameless) return type_of_nameless(operand, notes);
  throw Error(
      fmt::format("{0} is of {1}; if those are the bits of FP8, give {2} e4m3 or {2} e5m2. The oracle has no "
                  "integer types",
                  array.name, array.storage.name(), operand.flag));
}

bool is_held_by(Dtype type, const TypedOperand& operand) {
  bool held = true;
  walk(operand.grid, operand.places, [&](const std::byte* element) {
    const double value = operand.grid.array.storage.read(element);
    held = std::isnan(value) ||
           (std::abs(value) <= largest_finite(type) && round_to(type, static_cast<float>(value)) == value);
    return held;
  });
  return held;
}

/// For one that is stored in 16 bits or more.
std::optional<Dtype> type_of_widened(const TypedOperand& operand, const std::optional<OptionValue>& said,
                                     Notes& notes) {
  const Array& array = operand.grid.array;
  if (!said || !array.storage.is_floating()) return std::nullopt;
  // An engine's type for its cache says nothing of keys that have not been through the cache.
  const bool binding =
      operand.own && (said->is_flag() || is_among(plain_word(said->origin), "dtype q_dtype"));
  const Storage named = said->fp8().value_or(Storage{});
  const std::optional<Dtype> type = binding ? modelled(named, array) : named.fp8();
  if (!type || is_held_by(*type, operand)) return type;
  if (binding) {
    throw Error(
        fmt::format("{} is \"{}\", but {} has values that {} does not hold; save it as the kernel had it, "
                    "before any descale",
                    said->origin, excerpt(said->text), array.name, name_of(*type)));
  }
  notes.push_back(fmt::format("{} has values that {} does not hold, so it is not taken to be FP8", array.name,
                              name_of(*type)));
  return std::nullopt;
}

}  // namespace

bool is_unnamed_fp8(const Array& array, const Settings& settings) {
  const Storage& stored = array.storage;
  const auto is_vague = [](const std::optional<OptionValue>& said) {
    return !said || is_among(plain_word(said->text), "fp8 float8");
  };
  return stored.may_be_fp8() && (stored.is_integer() || stored.kind == Storage::Kind::opaque_byte) &&
         is_vague(settings.q_fp8) && is_vague(settings.kv_fp8);
}

bool has_unnamed_fp8(const Arrangement& call, const Settings& settings) {
  return std::ranges::any_of(std::array{&call.q, &call.k, &call.v},
                             [&](const Grid* grid) { return is_unnamed_fp8(grid->array, settings); });
}

std::array<std::optional<Dtype>, 3> fp8_types(const Arrangement& call, const Settings& settings,
                                              Notes& notes) {
  const std::array<TypedOperand, 3> operands{
      {{call.q, call.lengths.q, "--dtype", settings.q_fp8, settings.kv_fp8},
       {call.k, call.lengths.kv, "--kv-dtype", settings.kv_fp8, settings.q_fp8},
       {call.v, call.lengths.kv, "--kv-dtype", settings.kv_fp8, settings.q_fp8}}};
  std::array<std::optional<Dtype>, 3> types;
  for (std::size_t i = 0; i < types.size(); ++i) {
    const TypedOperand& operand = operands.at(i);
    if (i == 2 && call.v_in_k) {
      types[2] = types[1];
    } else if (settings.fnuz && is_unnamed_fp8(operand.grid.array, settings)) {
      types.at(i) = settings.fnuz;
    } else if (operand.grid.array.storage.may_be_fp8()) {
      types.at(i) = type_of_bytes(operand, notes);
    } else {
      // A cache in FP8 mostly serves a wider Q.
      types.at(i) = type_of_widened(operand, i == 0 ? operand.own : operand.said(), notes);
    }
  }
  return types;
}

}  // namespace attnfuzz::recording
