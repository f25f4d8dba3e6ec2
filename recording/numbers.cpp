#include "recording/numbers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "recording/attention/fp8.hpp"
#include "recording/walk.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::recording {
namespace {

using Types = EnumSet<Dtype>;
constexpr Types kAllTypes{Dtype::fp16, Dtype::bf16, Dtype::fp32};

bool is_words(const Storage& storage) {
  return storage.bytes == 2 && (storage.is_integer() || storage.kind == Storage::Kind::opaque);
}
bool is_wide(const Storage& storage) { return storage.is_floating() && storage.bytes > 2; }

void check_numeric(const Array& array) {
  if (array.storage.is_floating() || is_words(array.storage)) return;
  throw Error(fmt::format("{} is of {}, but must be of fp16, bf16, fp32 or fp64, or of raw 16-bit words",
                          array.name, array.storage.name()));
}

/// Set if the file itself says which 16-bit type it is.
std::optional<Dtype> narrow_type(const Storage& storage) {
  if (storage.bytes != 2 || !storage.is_floating()) return std::nullopt;
  return storage.kind == Storage::Kind::floating ? Dtype::fp16 : Dtype::bf16;
}

float narrowed(double value) {
  return std::abs(value) > largest_finite(Dtype::fp32) ? std::copysign(INFINITY, value) : value;
}

/// fp16 has three more bits of fraction where bf16 has exponent. So read as bf16, the middle half of its
/// values spans about 14 powers of two, where that of real values spans two or three.
bool words_look_like_fp16(const Grid& grid, const Places& places) {
  constexpr std::size_t kSample = 4096;
  constexpr int kWidestSpan = 8;
  std::vector<int> exponents;
  std::size_t seen = 0;
  walk(grid, places, [&](const std::byte* element) {
    const std::uint64_t magnitude = read_unsigned(element, 2, grid.array.storage.big_endian) & 0x7fffU;
    if (magnitude != 0) exponents.push_back(static_cast<int>(magnitude >> 7U));
    return ++seen < kSample;
  });
  std::ranges::sort(exponents);
  const std::size_t quarter = exponents.size() / 4;
  return quarter >= 8 && exponents[3 * quarter] - exponents[quarter] > kWidestSpan;
}

std::string names_of(const std::vector<std::string>& names) {
  return fmt::format("{} {}", fmt::join(names, ", "), names.size() == 1 ? "is" : "are");
}

Dtype narrowest_of(Types types) {
  return types.has(Dtype::bf16) ? Dtype::bf16 : types.has(Dtype::fp16) ? Dtype::fp16 : Dtype::fp32;
}

/// For inputs that are stored wider than a kernel may have had them. That their values fit a 16-bit type is
/// not enough, since tests often round the inputs of an fp32 kernel. Another input or an output must bear it
/// out.
Dtype widened_from(Types fitting, std::optional<Dtype> sibling, const Arrangement& call) {
  if (sibling && fitting.has(*sibling)) return *sibling;
  for (const OutputGrids& grids : call.outputs) {
    const Grid& out = grids.out.front();
    const Storage& stored = out.array.storage;
    const Dtype written = is_wide(stored) ? narrowest_of(types_that_hold(out, call.lengths.q))
                                          : narrow_type(stored).value_or(Dtype::bf16);
    // Coarse values such as small integers fit both 16-bit types, but a kernel's outputs seldom do.
    if (written != Dtype::fp32) return fitting.has(written) ? written : narrowest_of(fitting);
  }
  return Dtype::fp32;
}

/// The type that the kernel would have had for Q without FP8, as far as the output tells. No kernel's output
/// is as coarse as an FP8 Q.
Dtype type_beside_fp8(const Grid& out, const Places& rows, const Settings& settings) {
  if (settings.dtype) return *settings.dtype;
  if (out.array.storage.is_integer() && !settings.out_dtype && words_look_like_fp16(out, rows)) {
    throw Error(
        out.array.name +
        " holds raw 16-bit words that do not look like bf16; give --out-dtype fp16 or --out-dtype bf16");
  }
  return Dtype::bf16;
}

}  // namespace

Types types_that_hold(const Grid& grid, const Places& places) {
  const Storage& storage = grid.array.storage;
  const Types least = storage.bytes <= 4 ? Types{Dtype::fp32} : Types{};
  Types fitting = kAllTypes;
  walk(grid, places, [&](const std::byte* element) {
    const double value = storage.read(element);
    const float single = narrowed(value);
    if (std::isnan(value)) return true;
    if (single != value) fitting = {};
    if ((std::bit_cast<std::uint32_t>(single) & 0xffffU) != 0) fitting.set(Dtype::bf16, false);
    if (fitting.has(Dtype::fp16) && round_to(Dtype::fp16, single) != single) fitting.set(Dtype::fp16, false);
    return !least.has_all(fitting);
  });
  return fitting;
}

bool varies(const Grid& grid, const Places& places) {
  std::optional<double> first;
  bool differs = false;
  walk(grid, places, [&](const std::byte* element) {
    const double value = grid.array.storage.read(element);
    if (!std::isfinite(value)) return true;
    if (!first) first = value;
    differs = value != *first;
    return !differs;
  });
  return differs;
}

InputTypes input_types(const Arrangement& call, const Settings& settings, Notes& notes) {
  const auto in_fp8 = fp8_types(call, settings, notes);
  std::vector<std::pair<const Grid*, const Places*>> operands;
  if (!in_fp8[0]) operands.emplace_back(&call.q, &call.lengths.q);
  if (!in_fp8[1]) operands.emplace_back(&call.k, &call.lengths.kv);
  if (!in_fp8[2]) operands.emplace_back(&call.v, &call.lengths.kv);
  std::optional<Dtype> sibling;
  for (const auto& [grid, places] : operands) {
    check_numeric(grid->array);
    if (!sibling) sibling = narrow_type(grid->array.storage);
  }
  const bool narrow_stated = settings.dtype && settings.dtype != Dtype::fp32;
  const Dtype of_words = narrow_stated ? *settings.dtype : Dtype::bf16;
  Types fitting = kAllTypes;
  std::vector<std::string> words;
  std::vector<std::string> wide;
  for (const auto& [grid, places] : operands) {
    const Array& array = grid->array;
    if (is_words(array.storage) && !narrow_stated) {
      if (words_look_like_fp16(*grid, *places))
        throw Error(array.name +
                    " holds raw 16-bit words that do not look like bf16; give --dtype fp16 or --dtype bf16");
      words.push_back(array.name);
    } else if (is_wide(array.storage)) {
      fitting = fitting & types_that_hold(*grid, *places);
      wide.push_back(array.name);
    } else if (const auto own = narrow_type(array.storage);
               own && narrow_stated && own != settings.dtype && grid == &call.q) {
      throw Error(fmt::format("{} is stored as {}, so its type cannot be {}; --dtype settles it", array.name,
                              name_of(*own), name_of(*settings.dtype)));
    }
  }
  if (!words.empty())
    notes.push_back(names_of(words) + " stored as raw 16-bit words, and read as bf16 (--dtype)");

  if (!settings.dtype && fitting.empty())
    throw Error(
        names_of(wide) +
        " of fp64 values that fp32 does not hold; give --dtype with the type that the kernel was given");
  const Dtype of_wide = wide.empty()     ? Dtype::fp32
                        : settings.dtype ? *settings.dtype
                                         : widened_from(fitting, sibling, call);
  if (!fitting.has(of_wide)) {
    notes.push_back(fmt::format("{} rounded to {}, as the kernel is taken to have had them", names_of(wide),
                                name_of(of_wide)));
  } else if (!settings.dtype && of_wide != Dtype::fp32) {
    notes.push_back(fmt::format(
        "{} stored wider than {}, but every value fits it, so that is taken as the type (--dtype)",
        names_of(wide), name_of(of_wide)));
  }
  const auto type = [&](const Grid& grid) {
    const Storage& stored = grid.array.storage;
    return is_wide(stored) ? of_wide : narrow_type(stored).value_or(of_words);
  };
  InputTypes types{in_fp8[0].value_or(type(call.q)), in_fp8[1].value_or(type(call.k)),
                   in_fp8[2].value_or(type(call.v))};
  if (!wide.empty() && of_wide == Dtype::fp32 && narrowest_of(fitting) != Dtype::fp32)
    types.also_fits = narrowest_of(fitting);
  return types;
}

Dtype output_type(const Grid& out, const Places& rows, Dtype given, const Settings& settings, Notes& notes) {
  const Array& array = out.array;
  if (array.storage.may_be_fp8()) {
    throw Error(fmt::format("{} is of {}, but the bound is only for outputs of 16 bits or more", array.name,
                            array.storage.name()));
  }
  check_numeric(array);
  const Dtype input = is_fp8(given) ? type_beside_fp8(out, rows, settings) : given;
  const auto ask_about_cast = [&](Dtype type) {
    if (input != Dtype::fp32 || settings.dtype || settings.out_dtype || !varies(out, rows)) return;
    throw Error(
        fmt::format("the inputs are fp32, but {0} has only values of {1}; if the kernel was given them as "
                    "{1}, as under autocast, give --dtype {1}, or else --dtype fp32",
                    array.name, name_of(type)));
  };
  if (!is_wide(array.storage)) {
    const Dtype usual = array.storage.kind == Storage::Kind::opaque ? Dtype::bf16 : input;
    const Dtype likely = settings.out_dtype.value_or(usual) == Dtype::fp16 ? Dtype::fp16 : Dtype::bf16;
    const Dtype type = narrow_type(array.storage).value_or(likely);
    if (settings.out_dtype.value_or(type) != type)
      throw WrongType(fmt::format("{} is of {}, but its type is said to be {} (--out-dtype)", array.name,
                                  array.storage.name(), name_of(*settings.out_dtype)));
    if (!settings.out_dtype && !is_fp8(given) && input != Dtype::fp32 && type != input) {
      throw Error(
          fmt::format("{0} is of {1}, but the inputs are {2}; give --out-dtype {1} if the kernel is meant to "
                      "write that, or else --out-dtype {2}",
                      array.name, name_of(type), name_of(input)));
    }
    ask_about_cast(type);
    return type;
  }
  const Types fitting = types_that_hold(out, rows);
  if (settings.out_dtype) {
    if (fitting.has(*settings.out_dtype) || settings.out_dtype == Dtype::fp32) return *settings.out_dtype;
    throw WrongType(
        fmt::format("{} has values that {} does not hold, but that is said to be its type (--out-dtype)",
                    array.name, name_of(*settings.out_dtype)));
  }
  const Dtype narrowest = narrowest_of(fitting);
  if (input == Dtype::fp32) {
    if (narrowest != Dtype::fp32) ask_about_cast(narrowest);
    return Dtype::fp32;
  }
  // An fp16 kernel whose output is only as fine as bf16 has lost bits, unless that is said to be its type.
  const Dtype type = fitting.has(input) ? input : narrowest == Dtype::fp16 ? narrowest : Dtype::fp32;
  notes.push_back(
      type == Dtype::fp32
          ? fmt::format("{} has values that {} does not hold, so it is judged as fp32 (--out-dtype)",
                        array.name, name_of(input))
          : fmt::format("{} is stored wider than {}, but every value fits it, so that is taken as its type "
                        "(--out-dtype)",
                        array.name, name_of(type)));
  return type;
}

std::vector<TensorView> views_of(const Grid& grid, const Places& places, Dtype dtype,
                                 std::vector<Bytes>& kept) {
  const Storage& storage = grid.array.storage;
  const bool raw = is_words(storage) || storage.may_be_fp8();
  const bool same_bits =
      raw ? storage.bytes == bytes_of(dtype) : Storage{storage.kind, storage.bytes} == Storage::of(dtype);
  std::vector<TensorView> views;
  views.reserve(places.size());
  if (same_bits && !storage.big_endian && grid.further_columns.empty() && !grid.new_tokens &&
      std::ranges::all_of(places, [](const Place& place) { return place.pages.size() <= 1; })) {
    const std::byte* data = kept.emplace_back(grid.array.bytes()).data();
    for (const Place& place : places) {
      views.push_back({data + (place.len == 0 ? 0 : place.offset(grid, 0)) * storage.bytes, dtype,
                       grid.token.stride, grid.head.stride, grid.column.stride});
    }
    return views;
  }
  const std::int64_t token_stride = grid.head.size * grid.column.size;
  std::int64_t tokens = 0;
  for (const Place& place : places) tokens += place.len;
  const Scratch copy(saturating_product({tokens, token_stride, bytes_of(dtype)}));
  std::byte* target = copy.data();
  walk(grid, places, [&](const std::byte* element) {
    if (same_bits) {
      const std::uint64_t bits = read_unsigned(element, storage.bytes, storage.big_endian);
      std::memcpy(target, &bits, storage.bytes);
    } else {
      store(dtype, narrowed(storage.read(element)), target);
    }
    target += bytes_of(dtype);
    return true;
  });
  const std::byte* start = kept.emplace_back(copy.bytes()).data();
  for (const Place& place : places) {
    views.push_back({start, dtype, token_stride, grid.column.size});
    start += place.len * token_stride * bytes_of(dtype);
  }
  return views;
}

}  // namespace attnfuzz::recording
