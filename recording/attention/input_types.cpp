#include "recording/attention/input_types.hpp"

#include <fmt/format.h>

#include <cmath>

#include "recording/numbers.hpp"

namespace attnfuzz::recording {
namespace {

struct TypedOperand {
  const Grid& grid;
  const Places& places;
  const char* flag;
  const std::optional<OptionValue>& own;    ///< The stated type of this tensor.
  const std::optional<OptionValue>& other;  ///< For Q, the stated type of K and V. For those, that of Q.

  const std::optional<OptionValue>& said() const { return own ? own : other; }
};

Dtype modelled(const Storage& type, const Array& array) {
  if (const auto dtype = type.fp8()) return *dtype;
  reject(
      "{} is stored as {}, but the oracle models only the FP8 types {}; AMD's fnuz types give the same bits "
      "different values",
      array.name, type.name(), kFp8Dtypes.text());
}

/// ml_dtypes saves e5m2 with its own type code, but all its other 8-bit types with one shared code.
Dtype type_of_nameless(const TypedOperand& operand, Notes& notes) {
  const std::string& name = operand.grid.array.name;
  walk(operand.grid, operand.places, [&](const std::byte* element) {
    if (!std::isnan(load(Dtype::e4m3, element))) return true;
    reject(
        "{} does not name its 8-bit type, and has bits that are NaN in e4m3 but the largest number of "
        "e4m3fnuz; give {} with its type",
        name, operand.flag);
  });
  add_note(notes,
           "{} does not name its 8-bit type, and is read as e4m3, which ml_dtypes calls float8_e4m3fn ({})",
           name, operand.flag);
  return Dtype::e4m3;
}

Dtype type_of_bytes(const TypedOperand& operand, Notes& notes) {
  const Array& array = operand.grid.array;
  const bool nameless = array.storage.kind == Storage::Kind::opaque_byte;
  if (!nameless && !array.storage.is_integer()) {
    const Dtype type = modelled(array.storage, array);
    if (!operand.own || operand.own->fp8() == array.storage) return type;
    reject("{} is stored as {}, but {} is \"{}\"; {} settles it", array.name, name_of(type),
           operand.own->origin, excerpt(operand.own->text), operand.flag);
  }
  if (const auto& said = operand.said()) return modelled(said->fp8().value_or(Storage{}), array);
  if (nameless) return type_of_nameless(operand, notes);
  reject(
      "{} is stored as {}; if those are the bits of FP8, give {}. If they are codes with scales, give "
      "--kv-format",
      array.name, array.storage.name(), type_choices(operand.flag, kFp8Dtypes));
}

bool is_held_by(Dtype type, const TypedOperand& operand) {
  return walk(operand.grid, operand.places, [&](const std::byte* element) {
    const double value = operand.grid.array.storage.read(element);
    return std::isnan(value) ||
           (std::abs(value) <= largest_finite(type) && round_to(type, static_cast<float>(value)) == value);
  });
}

/// Decides whether a tensor of 16 bits or more was widened from the FP8 type that `said` names.
std::optional<Dtype> type_of_widened(const TypedOperand& operand, const std::optional<OptionValue>& said,
                                     Notes& notes) {
  const Array& array = operand.grid.array;
  if (!said || !array.storage.is_floating()) return std::nullopt;
  // An engine's cache type is only a hint, because these keys may not have passed through the cache.
  const bool binding = operand.own && (said->is_flag() || is_spelled(said->origin, "dtype q_dtype"));
  const Storage named = said->fp8().value_or(Storage{});
  const std::optional<Dtype> type = binding ? modelled(named, array) : named.fp8();
  if (!type || is_held_by(*type, operand)) return type;
  if (binding) {
    reject(
        "{} is \"{}\", but {} has values that {} does not hold; save it as the kernel had it, before any "
        "descale",
        said->origin, excerpt(said->text), array.name, name_of(*type));
  }
  add_note(notes, "{} has values that {} does not hold, so it is not taken to be FP8", array.name,
           name_of(*type));
  return std::nullopt;
}

/// Returns the FP8 type of Q, K or V, or nothing if the tensor is not FP8.
std::optional<Dtype> fp8_type_of(const TypedOperand& operand, bool is_q, const Settings& settings,
                                 Notes& notes) {
  if (settings.fnuz && is_unnamed_fp8(operand.grid.array, settings)) return settings.fnuz;
  if (operand.grid.array.storage.may_be_fp8()) return type_of_bytes(operand, notes);
  // An FP8 cache usually serves a 16-bit Q, so the cache's type is not applied to Q.
  return type_of_widened(operand, is_q ? operand.own : operand.said(), notes);
}

std::string names_of(const std::vector<std::string>& names) {
  return fmt::format("{} {}", fmt::join(names, ", "), names.size() == 1 ? "is" : "are");
}

/// Infers the original type of inputs that are stored in fp32 or fp64. It is not enough that their values fit
/// a 16-bit type, because tests often round the inputs of an fp32 kernel. Another input or an output must
/// confirm it.
Dtype widened_from(EnumSet<Dtype> fitting, std::optional<Dtype> sibling, const Arrangement& call) {
  if (sibling && fitting.has(*sibling)) return *sibling;
  for (const OutputGrids& grids : call.outputs) {
    const Grid& out = grids.out.front();
    const Storage& stored = out.array.storage;
    const Dtype written = stored.is_wider_than_16_bits()
                              ? narrowest_of(types_that_hold(out, call.lengths.q))
                              : stored.dtype_among(k16BitDtypes).value_or(Dtype::bf16);
    // Coarse values such as small integers fit both 16-bit types, but a kernel's outputs seldom do.
    if (written != Dtype::fp32) return fitting.has(written) ? written : narrowest_of(fitting);
  }
  return Dtype::fp32;
}

}  // namespace

bool is_unnamed_fp8(const Array& array, const Settings& settings) {
  const Storage& stored = array.storage;
  const auto is_vague = [](const std::optional<OptionValue>& said) {
    return !said || is_spelled(said->text, "fp8 float8");
  };
  return stored.may_be_fp8() && (stored.is_integer() || stored.kind == Storage::Kind::opaque_byte) &&
         is_vague(settings.q_fp8) && is_vague(settings.kv_fp8);
}

InputTypes input_types(const Arrangement& call, const Settings& settings, Notes& notes) {
  const std::array<TypedOperand, 3> operands{
      {{call.q, call.lengths.q, "--dtype", settings.q_fp8, settings.kv_fp8},
       {call.k, call.lengths.kv, "--kv-dtype", settings.kv_fp8, settings.q_fp8},
       {call.v, call.lengths.kv, "--kv-dtype", settings.kv_fp8, settings.q_fp8}}};
  const bool narrow_stated = settings.dtype && settings.dtype != Dtype::fp32;
  const Dtype of_words = narrow_stated ? *settings.dtype : Dtype::bf16;
  std::array<std::optional<Dtype>, 3> in_fp8;
  std::optional<Dtype> sibling;  // The type of the first input that is stored in a 16-bit type.
  EnumSet<Dtype> fitting = kWideDtypes;
  std::vector<std::string> words;
  std::vector<std::string> wide;
  for (std::size_t i = 0; i < (call.scaled.empty() ? operands.size() : 1); ++i) {
    const auto& [grid, places, flag, own_fp8, other_fp8] = operands.at(i);
    in_fp8.at(i) = i == 2 && call.v_in_k ? in_fp8[1] : fp8_type_of(operands.at(i), i == 0, settings, notes);
    if (in_fp8.at(i)) continue;
    const Array& array = grid.array;
    check_numeric(array);
    const std::optional<Dtype> own = array.storage.dtype_among(k16BitDtypes);
    if (!sibling) sibling = own;
    if (array.storage.is_raw_words() && !narrow_stated) {
      check_words_look_like_bf16(grid, places, "--dtype");
      words.push_back(array.name);
    } else if (array.storage.is_wider_than_16_bits()) {
      fitting = fitting & types_that_hold(grid, places);
      wide.push_back(array.name);
    } else if (i == 0 && own && narrow_stated && own != settings.dtype) {
      reject("{} is stored as {}, so its type cannot be {}; --dtype settles it", array.name, name_of(*own),
             name_of(*settings.dtype));
    }
  }
  if (!words.empty())
    notes.push_back(names_of(words) + " stored as raw 16-bit words, and read as bf16 (--dtype)");

  Dtype of_wide = settings.dtype.value_or(Dtype::fp32);
  if (!wide.empty() && !settings.dtype) {
    check_fits_fp32(names_of(wide), fitting);
    of_wide = widened_type(names_of(wide), widened_from(fitting, sibling, call), "--dtype", notes);
  } else if (!fitting.has(of_wide)) {
    add_note(notes, "{} rounded to {}, the type that the kernel is assumed to have received", names_of(wide),
             name_of(of_wide));
  }
  const auto type = [&](const Grid& grid) {
    const Storage& stored = grid.array.storage;
    return stored.is_wider_than_16_bits() ? of_wide : stored.dtype_among(k16BitDtypes).value_or(of_words);
  };
  InputTypes types{in_fp8[0].value_or(type(call.q)), in_fp8[1].value_or(type(call.k)),
                   in_fp8[2].value_or(type(call.v))};
  if (!call.scaled.empty()) {
    if (is_fp8(types.q))
      reject("{} is FP8, which the oracle does not model beside a scaled cache", call.q.array.name);
    types.k = types.v = Dtype::fp32;
  }
  if (!wide.empty() && of_wide == Dtype::fp32 && narrowest_of(fitting) != Dtype::fp32)
    types.also_fits = narrowest_of(fitting);
  return types;
}

}  // namespace attnfuzz::recording
