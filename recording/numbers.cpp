#include "recording/numbers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "support/saturating.hpp"

namespace attnfuzz::recording {

void check_numeric(const Array& array) {
  if (array.storage.is_floating() || array.storage.is_raw_words()) return;
  reject("{} is stored as {}, but must be stored as {} or fp64, or as raw 16-bit words", array.name,
         array.storage.name(), kWideDtypes.text());
}

/// fp16 has three bits of fraction where bf16 has exponent. So if fp16 is read as bf16, the middle half of
/// the values spans about 14 powers of two, whereas real data spans two or three.
void check_words_look_like_bf16(const Grid& grid, const Places& places, const char* flag) {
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
  if (quarter < 8 || exponents[3 * quarter] - exponents[quarter] <= kWidestSpan) return;
  reject("{} holds raw 16-bit words that do not look like bf16; give {}", grid.array.name,
         type_choices(flag, k16BitDtypes));
}

Dtype narrowest_of(EnumSet<Dtype> types) {
  return types.has(Dtype::bf16) ? Dtype::bf16 : types.has(Dtype::fp16) ? Dtype::fp16 : Dtype::fp32;
}

EnumSet<Dtype> types_that_hold(const Grid& grid, const Places& places) {
  const Storage& storage = grid.array.storage;
  const EnumSet<Dtype> least = storage.bytes <= 4 ? EnumSet<Dtype>{Dtype::fp32} : EnumSet<Dtype>{};
  EnumSet<Dtype> fitting = kWideDtypes;
  walk(grid, places, [&](const std::byte* element) {
    const double value = storage.read(element);
    const float single = to_fp32(value);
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
  return !walk(grid, places, [&](const std::byte* element) {
    const double value = grid.array.storage.read(element);
    if (!first && std::isfinite(value)) first = value;
    return !std::isfinite(value) || value == first;
  });
}

Dtype widened_type(const std::string& subject, Dtype type, const char* flag, Notes& notes) {
  if (type == Dtype::fp32) return type;
  add_note(notes, "{} stored wider than {}, but every value fits it, so that is taken as the type ({})",
           subject, name_of(type), flag);
  return type;
}

void check_fits_fp32(const std::string& subject, EnumSet<Dtype> fitting) {
  if (!fitting.empty()) return;
  reject(
      "{} stored as fp64, with values that fp32 does not hold; give --dtype with the type that the kernel "
      "received",
      subject);
}

Dtype output_type(const Grid& out, const Places& rows, Dtype q_type, const Settings& settings, Notes& notes) {
  const Array& array = out.array;
  if (array.storage.may_be_fp8()) {
    reject("{} is stored as {}, but the bound is only for outputs of 16 bits or more", array.name,
           array.storage.name());
  }
  check_numeric(array);
  if (is_fp8(q_type) && array.storage.is_integer() && !settings.dtype && !settings.out_dtype)
    check_words_look_like_bf16(out, rows, "--out-dtype");
  // No kernel writes its output as coarsely as an FP8 Q, so the model's own type is expected instead.
  const Dtype input = is_fp8(q_type) ? settings.dtype.value_or(Dtype::bf16) : q_type;
  const auto ask_about_conversion = [&](Dtype type) {
    if (input != Dtype::fp32 || settings.dtype || settings.out_dtype || !varies(out, rows)) return;
    reject(
        "the inputs are fp32, but every value of {0} fits {1}; if the kernel received the inputs as {1}, as "
        "under autocast, give --dtype {1}, or else --dtype fp32",
        array.name, name_of(type));
  };
  if (!array.storage.is_wider_than_16_bits()) {
    const Dtype usual = array.storage.kind == Storage::Kind::opaque ? Dtype::bf16 : input;
    const Dtype likely = settings.out_dtype.value_or(usual) == Dtype::fp16 ? Dtype::fp16 : Dtype::bf16;
    const Dtype type = array.storage.dtype_among(k16BitDtypes).value_or(likely);
    if (settings.out_dtype.value_or(type) != type)
      throw WrongType(fmt::format("{} is stored as {}, but its stated type is {} (--out-dtype)", array.name,
                                  array.storage.name(), name_of(*settings.out_dtype)));
    if (!settings.out_dtype && !is_fp8(q_type) && input != Dtype::fp32 && type != input) {
      reject(
          "{0} is stored as {1}, but the inputs are {2}; give --out-dtype {1} if the kernel is meant to "
          "write that, or else --out-dtype {2}",
          array.name, name_of(type), name_of(input));
    }
    ask_about_conversion(type);
    return type;
  }
  const EnumSet<Dtype> fitting = types_that_hold(out, rows);
  if (settings.out_dtype) {
    if (fitting.has(*settings.out_dtype) || settings.out_dtype == Dtype::fp32) return *settings.out_dtype;
    throw WrongType(
        fmt::format("{0} has values that {1} cannot hold, although {1} is its stated type; round it to {1} "
                    "before saving it, or give its real type with --out-dtype",
                    array.name, name_of(*settings.out_dtype)));
  }
  const Dtype narrowest = narrowest_of(fitting);
  if (input == Dtype::fp32) {
    if (narrowest != Dtype::fp32) ask_about_conversion(narrowest);
    return Dtype::fp32;
  }
  // If the inputs are fp16 and the output only has bf16's precision, the kernel has lost bits. So bf16 is not
  // inferred here, and must be stated.
  const Dtype type = fitting.has(input) ? input : narrowest == Dtype::fp16 ? narrowest : Dtype::fp32;
  if (type != Dtype::fp32) return widened_type(array.name + " is", type, "--out-dtype", notes);
  add_note(notes, "{} has values that {} does not hold, so it is judged as fp32 (--out-dtype)", array.name,
           name_of(input));
  return type;
}

std::vector<TensorView> views_of(const Grid& grid, const Places& places, Dtype dtype,
                                 std::vector<Bytes>& kept) {
  const Storage& storage = grid.array.storage;
  const bool raw = storage.is_raw_words() || storage.may_be_fp8();
  const bool same_bits =
      raw ? storage.bytes == bytes_of(dtype) : Storage{storage.kind, storage.bytes} == Storage::of(dtype);
  std::vector<TensorView> views;
  views.reserve(places.size());
  if (same_bits && !storage.big_endian && grid.further_columns.empty() && !grid.new_tokens &&
      std::ranges::all_of(
          places, [](const Place& place) { return place.pages.size() <= 1 && place.slots.empty(); })) {
    const std::byte* data = kept.emplace_back(grid.array.bytes()).data();
    for (const Place& place : places) {
      views.push_back({data + (place.len == 0 ? 0 : place.offset(grid, 0)) * storage.bytes, dtype,
                       grid.token.stride, grid.head.stride, grid.column.stride});
    }
    return views;
  }
  const std::int64_t token_stride = grid.head.size * grid.column.size;
  const Scratch copy(saturating_product({total_length(places), token_stride, bytes_of(dtype)}));
  std::byte* target = copy.data();
  walk(grid, places, [&](const std::byte* element) {
    if (same_bits) {
      const std::uint64_t bits = read_unsigned(element, storage.bytes, storage.big_endian);
      std::memcpy(target, &bits, storage.bytes);
    } else {
      store(dtype, to_fp32(storage.read(element)), target);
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
