#include "recording/attention/scaled.hpp"

#include <fmt/format.h>

#include <cstring>

#include "problem/attention/validate.hpp"
#include "support/saturating.hpp"

namespace attnfuzz::recording {
namespace {

bool is_untyped_byte(const Storage& storage) {
  return storage == Storage::named("uint8") || storage.kind == Storage::Kind::opaque_byte;
}

/// Whether the cache's type allows the format. A row that holds its own scales is bytes of any type.
bool suits_codes(const ScaledFormat& format, const Storage& storage, const Settings& settings) {
  if (!storage.may_be_fp8()) return false;
  if (!format.has_scale_tensor()) return true;
  if (settings.kv_fp8 && (format.code != Code::e4m3 || settings.kv_fp8->fp8() != Storage::of(Dtype::e4m3)))
    return false;
  if (format.code == Code::e4m3)
    return is_untyped_byte(storage) ||
           (storage.is_integer() ? settings.kv_fp8.has_value() : storage == Storage::of(Dtype::e4m3));
  return storage.is_integer() || (format.code != Code::int8 && is_untyped_byte(storage));
}

bool suits_scales(ScaleType type, const Storage& storage) {
  if (type == ScaleType::fp32 || type == ScaleType::fp16)
    return storage == Storage::of(type == ScaleType::fp32 ? Dtype::fp32 : Dtype::fp16);
  return is_untyped_byte(storage) || (type == ScaleType::e4m3 && storage == Storage::of(Dtype::e4m3));
}

const Array& stored_cache(const TensorsByRole& tensors) {
  return tensors.inputs.at(tensors.has(Role::k) ? Role::k : Role::kv);
}

const Array* any_scales(const TensorsByRole& tensors) {
  for (const Role role : {Role::k_scales, Role::v_scales, Role::kv_scales}) {
    if (tensors.has(role)) return tensors.find(role);
  }
  return nullptr;
}

int key_columns(const TensorsByRole& tensors) {
  return static_cast<int>(std::min<std::int64_t>(tensors.columns_of(Role::q), limits::kHeadSize + 1));
}

/// Returns the names of the formats that have the cache's type and width, and the type of its scales.
std::vector<std::string> fitting_formats(const TensorsByRole& tensors, const Settings& settings) {
  const Array& cache = stored_cache(tensors);
  const Array* scales = any_scales(tensors);
  const int columns = key_columns(tensors);
  std::vector<std::string> fitting;
  for (const auto& [name, format] : kNamedFormats) {
    if (format.has_scale_tensor() != (scales != nullptr) || !suits_codes(format, cache.storage, settings) ||
        !ScaledRows::misfit(format, columns).empty())
      continue;
    const ScaledRows rows(format, columns);
    const bool may_be_fused = scales != nullptr && !tensors.has(Role::k);
    if (cache.last_size() != rows.stored_bytes() &&
        !(may_be_fused && cache.last_size() == 2 * std::int64_t{rows.stored_bytes()}))
      continue;
    if (scales != nullptr && (!suits_scales(format.scale, scales->storage) ||
                              (format.block > 0 && scales->last_size() != rows.blocks())))
      continue;
    if (format.place != ScalePlace::interleaved || tensors.is_paged()) fitting.emplace_back(name);
  }
  return fitting;
}

ScaledFormat format_named(const std::string& name) {
  return std::ranges::find(kNamedFormats, name, &NamedFormat::name)->format;
}

/// FlashInfer's kv_cache_sf holds the scales of K and of V along its first or second axis.
void split_scales(TensorsByRole& tensors) {
  const Array both = tensors.inputs.at(Role::kv_scales);
  for (const Role role : {Role::k_scales, Role::v_scales}) {
    if (tensors.has(role)) reject_both(tensors.inputs.at(role).name, both.name);
  }
  if (both.rank() < 3 || (both.shape[0] == 2) == (both.shape[1] == 2))
    reject("cannot tell what separates K's scales from V's in {}; save them as k_scales and v_scales",
           both.title());
  const int axis = both.shape[0] == 2 ? 0 : 1;
  tensors.inputs.emplace(Role::k_scales, both.at(axis, 0));
  tensors.inputs.emplace(Role::v_scales, both.at(axis, 1));
}

/// Returns the scales with the axes of the codes, of which the last counts blocks.
Array scales_for(const Array& codes, const ScaledRows& rows, const Array& scales) {
  const std::string format = text_of(rows.format());
  if (!suits_scales(rows.format().scale, scales.storage)) {
    reject("{} is stored as {}, but the scales of {} are {} (--kv-format)", scales.name,
           scales.storage.name(), format, name_of(rows.format().scale));
  }
  Shape wanted = codes.shape;
  wanted.back() = rows.blocks();
  if (scales.shape == wanted) return scales;
  if (Array whole = scales.with_new_axis(scales.rank()); whole.shape == wanted) return whole;
  reject("{} must be {}, to hold the {} scales of {}", scales.title(), shape_text(wanted), format,
         codes.title());
}

ScaledRows scaled_value_rows(const Array& codes, const ScaledFormat& format) {
  for (int columns = 1; columns <= limits::kHeadSize; ++columns) {
    if (!ScaledRows::misfit(format, columns).empty()) continue;
    if (ScaledRows rows(format, columns); rows.stored_bytes() == codes.last_size()) return rows;
  }
  reject("{} has rows of {} bytes, which no head size gives in {} (--kv-format)", codes.title(),
         codes.last_size(), text_of(format));
}

/// Whether the bytes of a row lie together or, with scales at a page's end, all those of a page.
bool has_whole_runs(const Array& codes, const ScaledFormat& format) {
  const int first = format.place == ScalePlace::page_end ? 1 : codes.rank() - 1;
  std::int64_t stride = 1;
  for (int axis = codes.rank() - 1; axis >= first; stride *= codes.shape[axis--]) {
    if (codes.shape[axis] > 1 && codes.strides[axis] != stride) return false;
  }
  return true;
}

}  // namespace

std::optional<ScaledFormat> choose_format(const TensorsByRole& tensors, const Settings& settings,
                                          Notes& notes) {
  const Array& cache = stored_cache(tensors);
  const Array* scales = any_scales(tensors);
  if (const std::optional<ScaledFormat>& stated = settings.kv_format) {
    if (!suits_codes(*stated, cache.storage, settings)) {
      reject("{} is stored as {}{}, which cannot hold the codes of {} (--kv-format)", cache.name,
             cache.storage.name(), settings.kv_fp8 ? " and said to be FP8" : "", text_of(*stated));
    }
    if (scales != nullptr && !stated->has_scale_tensor())
      reject("has {}, but {} keeps its scales in the cache (--kv-format)", scales->name, text_of(*stated));
    return stated;
  }
  const int columns = key_columns(tensors);
  if (scales == nullptr && (columns == 0 || cache.last_size() % columns == 0)) return std::nullopt;
  const std::vector<std::string> fitting = fitting_formats(tensors, settings);
  // Without a tensor of scales, only FlashMLA's own sizes leave no doubt.
  const std::string flashmla = fmt::format("flashmla_{}", cache.last_size());
  const bool is_flashmla = !tensors.has(Role::v) && std::ranges::count(fitting, flashmla) > 0;
  if (is_flashmla || (scales != nullptr && fitting.size() == 1)) {
    const std::string& name = is_flashmla ? flashmla : fitting.front();
    add_note(notes, "{} is taken to have the scaled format {} (--kv-format)", cache.title(), name);
    return format_named(name);
  }
  if (scales == nullptr && (fitting.empty() || !tensors.has(Role::k))) return std::nullopt;
  if (fitting.empty()) {
    reject("{} of {} and {} of {} fit no scaled format at a head size of {}; give --kv-format to learn why",
           cache.title(), cache.storage.name(), scales->title(), scales->storage.name(), columns);
  }
  reject("{} looks like a scaled cache, but does not say of which format; give --kv-format {}", cache.title(),
         fmt::join(fitting, " or --kv-format "));
}

ScaledRows scaled_key_rows(const TensorsByRole& tensors, const ScaledFormat& format) {
  const Array& q = tensors.inputs.at(Role::q);
  const int columns = key_columns(tensors);
  if (columns > limits::kHeadSize) reject("the head size of {} is past {}", q.title(), limits::kHeadSize);
  if (const std::string why = ScaledRows::misfit(format, columns); !why.empty())
    reject("the head size of {} {} (--kv-format)", q.title(), why);
  return {format, columns};
}

void set_codes_aside(TensorsByRole& tensors, const ScaledFormat& format) {
  if (tensors.further_columns.contains(Role::k) || tensors.has(Role::k_extend))
    throw Error("a scaled cache must hold all of K in one tensor");
  if (tensors.has(Role::kv_scales)) split_scales(tensors);
  if (!tensors.has(Role::v) && tensors.has(Role::v_scales))
    reject("has {0} but no v; if V is inside K, give --ignore {0}", tensors.inputs.at(Role::v_scales).name);
  for (const auto& [role, of_scales] : {std::pair{Role::k, Role::k_scales}, {Role::v, Role::v_scales}}) {
    if (!tensors.has(role)) continue;
    Array& cache = tensors.inputs.at(role);
    if (cache.rank() < 2 || cache.storage != tensors.inputs.at(Role::k).storage)
      reject("{} must have K's type and at least two axes", cache.title());
    const ScaledRows rows =
        role == Role::k ? scaled_key_rows(tensors, format) : scaled_value_rows(cache, format);
    if (cache.last_size() != rows.stored_bytes()) {
      reject("{} must have rows of {} bytes, for {} columns in {} (--kv-format)", cache.title(),
             rows.stored_bytes(), rows.columns(), text_of(format));
    }
    ScaledArrays& own = tensors.scaled.emplace_back(
        ScaledArrays{rows, has_whole_runs(cache, format) ? cache : cache.packed()});
    if (format.has_scale_tensor()) {
      if (!tensors.has(of_scales)) {
        Shape shape = cache.shape;
        shape.back() = rows.blocks();
        reject(
            "{1} needs the tensor {0} of shape {2}, and a smaller array counts as a descale; give --tensor "
            "{0}=NAME",
            name_of(of_scales), text_of(format), shape_text(shape));
      }
      own.scales = scales_for(cache, rows, tensors.inputs.at(of_scales));
    }
    cache.shape.back() = rows.columns();
    cache.strides.back() = 0;
  }
}

ScaledGrid::ScaledGrid(const ScaledArrays& arrays, const std::string& layout, bool is_v)
    : codes_(grid_of(arrays.codes, layout)),
      scales_(arrays.scales),
      memory_{arrays.rows,
              is_v,
              codes_.token.size,
              codes_.head.size,
              {codes_.outer.stride, codes_.token.stride, codes_.head.stride}} {
  const std::string title = arrays.codes.title();
  const ScalePlace place = arrays.rows.format().place;
  if (!layout.ends_with('d')) reject("the bytes of a row must be the last axis of {}", title);
  if (place == ScalePlace::page_end && !is_among(layout, "pshd psd phd pd"))
    reject("{} has scales at the end of each page, so it must be pages of [P, S, H, D] (--kv-layout)", title);
  if (place == ScalePlace::interleaved && (layout.find('p') == std::string::npos || memory_.slots % 4 != 0))
    reject("{} has interleaved scales, so it must be pages of a multiple of 4 slots (--kv-format)", title);
  if (!scales_) return;
  const Grid scales = grid_of(*scales_, layout);
  memory_.scale_strides = {scales.outer.stride, scales.token.stride, scales.head.stride};
  memory_.block_stride = scales.column.stride;
}

std::vector<std::byte> ScaledGrid::plain_row(const Place& place, std::int64_t token,
                                             std::int64_t head) const {
  const Bytes codes = codes_.array.bytes();
  const Bytes scales = scales_ ? scales_->bytes() : Bytes();
  std::vector<std::byte> plain(rows().plain_bytes());
  const auto [outer, slot] = place.locate(codes_, token);
  memory_.for_each_run({outer, slot, head}, [&](const ScaledRun& run) {
    std::memcpy(&plain[run.plain], (run.is_in_scale_tensor ? scales : codes).data() + run.offset, run.bytes);
  });
  return plain;
}

ScaledGrid::RowEdit ScaledGrid::edit_for(const NamedMistake* mistake, const ScaledGrid& k) const {
  if (mistake != &kNibblesExchanged && mistake != &kFirstScaleOfRow && mistake != &kScalesOfKForV) return {};
  return [this, mistake, &k](const Place& place, std::int64_t token, std::int64_t head,
                             std::span<std::byte> plain) {
    if (mistake == &kNibblesExchanged) {
      for (std::byte& codes : plain.first(rows().scale_offset(0))) codes = codes << 4U | codes >> 4U;
      return;
    }
    const bool is_first = mistake == &kFirstScaleOfRow;
    const std::vector<std::byte> source = (is_first ? *this : k).plain_row(place, token, head);
    for (int b = 0; b < rows().blocks(); ++b) {
      std::copy_n(&source[rows().scale_offset(is_first ? 0 : b)], bytes_of(rows().format().scale),
                  &plain[rows().scale_offset(b)]);
    }
  };
}

std::vector<TensorView> ScaledGrid::dequantised(const Places& places, bool in_bf16, float descale,
                                                ScaledV& found, std::vector<Bytes>& kept,
                                                const RowEdit& edit) const {
  const std::int64_t columns = rows().columns();
  const std::int64_t row_bytes = columns * bytes_of(Dtype::fp32);
  const Scratch copy(saturating_product({total_length(places), memory_.heads, row_bytes}));
  kept.push_back(copy.bytes());
  std::byte* target = copy.data();
  std::vector<TensorView> views;
  std::vector<float> values(columns);
  for (const Place& place : places) {
    views.push_back({target, Dtype::fp32, memory_.heads * columns, columns});
    for (std::int64_t n = 0; n < place.len * memory_.heads; ++n, target += row_bytes) {
      std::vector<std::byte> plain = plain_row(place, n / memory_.heads, n % memory_.heads);
      if (edit) edit(place, n / memory_.heads, n % memory_.heads, plain);
      for (int b = 0; in_bf16 && rows().format().scale == ScaleType::fp32 && b < rows().blocks(); ++b) {
        store(Dtype::fp32, round_to(Dtype::bf16, rows().scale_at(plain.data(), b)),
              &plain[rows().scale_offset(b)]);
      }
      rows().dequantise(plain.data(), values);
      for (std::size_t c = 0; in_bf16 && c < values.size(); ++c) values[c] = round_to(Dtype::bf16, values[c]);
      add_to_scaled_v(rows(), plain.data(), values, descale, found);
      std::memcpy(target, values.data(), row_bytes);
    }
  }
  return views;
}

}  // namespace attnfuzz::recording
