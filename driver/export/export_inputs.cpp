#include "driver/export/export_inputs.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/attention/logical.hpp"
#include "problem/attention/shapes.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::driver {
namespace {

using recording::Archive;
using recording::Shape;
using recording::Storage;

/// Whether V follows K in the last axis.
bool is_side_by_side(CacheLayout layout) {
  return layout == CacheLayout::psh_kv_d || layout == CacheLayout::phs_kv_d;
}

/// The layout in which the cache is written. A contract's layout for K and V together cannot hold a V that is
/// part of K, nor on an axis of 2 one of another size; their common order of axes is then all that is left.
CacheLayout written_layout(const Call& call) {
  const CacheLayout layout = call.placement.cache.value_or(CacheLayout::pshd);
  if (!is_fused(layout) ||
      (!call.v_in_k && (is_side_by_side(layout) || call.heads.qk_size == call.heads.v_size)))
    return layout;
  return layout == CacheLayout::p_kv_hsd || layout == CacheLayout::phs_kv_d ? CacheLayout::phsd
                                                                            : CacheLayout::pshd;
}

class Writer {
 public:
  Writer(const Call& call, const Contract& contract)
      : call_(call), extents_(extents_of(call)), form_(call.placement.form), cache_(written_layout(call)) {
    archive_.metadata =
        recording::metadata_of({call.heads, call.options, contract.conventions, contract.arithmetic});
    const auto put = [&](const char* key, std::string_view value) {
      archive_.metadata.push_back({key, std::string(value)});
    };
    put("dtype", name_of(call.dtype));
    put("layout", name_of(form_));
    put("kv_layout", call.placement.cache    ? name_of(cache_)
                     : call.placement.paging ? "pshd"
                                             : name_of(form_));
    if (call.mask) put("masked_rows", "zero");
    if (call.fp8) put("kv_dtype", name_of(call.fp8->dtype));
    if (call.v_in_k || (is_fused(cache_) && call.heads.v_size != call.heads.qk_size))
      put("head_dim_v", std::to_string(call.heads.v_size));
  }

  Archive archive() && {
    const LogicalInputs inputs = make_inputs(call_);
    const Heads& heads = call_.heads;
    const bool packed = form_ == Form::thd;
    add_tokens("q", inputs.q, heads.q, &Request::q_len);
    add_lengths(packed, packed ? "cu_seqlens_q" : "seqused_q", &Request::q_len);
    if (call_.placement.paging) {
      add_caches(inputs);
      add_table();
    } else {
      add_tokens("k", inputs.k, heads.kv, &Request::kv_len);
      if (!call_.v_in_k) add_tokens("v", inputs.v, heads.kv, &Request::kv_len);
    }
    const bool packed_keys = packed && !call_.placement.paging;
    add_lengths(packed_keys, packed_keys ? "cu_seqlens_k" : "seqused_k", &Request::kv_len);
    if (call_.has_tree()) {
      add_tree(inputs.bias);
    } else if (call_.mask) {
      add_mask(inputs.bias);
    }
    if (call_.fp8) add_descales(*call_.fp8);
    std::vector<float> slopes = call_.slopes;
    for (const Request& request : call_.requests)
      slopes.insert(slopes.end(), request.slopes.begin(), request.slopes.end());
    add_floats("alibi_slopes", call_.has_request_slopes() ? Shape{extents_.batch, heads.q} : Shape{heads.q},
               slopes);
    add_floats("sinks", {heads.q}, call_.options.sinks);
    return std::move(archive_);
  }

 private:
  void add(const char* name, Storage storage, Shape shape, std::span<const std::byte> bytes) {
    archive_.arrays.emplace_back(
        name, storage, std::move(shape),
        recording::copy_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  }
  void add_ints(const char* name, Shape shape, std::span<const std::int32_t> values) {
    add(name, {Storage::Kind::signed_integer, 4}, std::move(shape), std::as_bytes(values));
  }
  void add_floats(const char* name, Shape shape, std::span<const float> values) {
    if (!values.empty()) add(name, Storage::of(Dtype::fp32), std::move(shape), std::as_bytes(values));
  }

  void add_lengths(bool as_offsets, const char* name, int Request::* length) {
    std::vector<std::int32_t> numbers(as_offsets ? 1 : 0);
    for (const Request& request : call_.requests)
      numbers.push_back((as_offsets ? numbers.back() : 0) + request.*length);
    add_ints(name, {std::ssize(numbers)}, numbers);
  }

  static std::vector<std::byte> filled(Dtype dtype, std::int64_t elements, float value) {
    std::vector<std::byte> bytes(elements * bytes_of(dtype));
    for (std::size_t at = 0; at < bytes.size(); at += bytes_of(dtype))
      store(dtype, saturated(dtype, value), &bytes[at]);
    return bytes;
  }
  float unused() const { return call_.placement.unused == Filler::loud ? 1000 : NAN; }

  void add_tokens(const char* name, const DenseTensor& tensor, std::int64_t heads, int Request::* length) {
    const bool is_q = length == &Request::q_len;
    const Storage storage = Storage::of(tensor.dtype());
    if (form_ == Form::thd)
      return add(name, storage, {is_q ? extents_.q_rows : extents_.kv_rows, heads, tensor.columns()},
                 tensor.bytes());
    const std::int64_t longest = is_q ? extents_.max_q_len : extents_.max_kv_len;
    const std::int64_t width = std::int64_t{tensor.columns()} * storage.bytes;
    std::vector<std::byte> padded =
        filled(tensor.dtype(), extents_.batch * longest * heads * tensor.columns(), is_q ? 0 : unused());
    std::int64_t token = 0;
    for (std::int64_t b = 0; b < extents_.batch; ++b) {
      for (int i = 0; i < call_.requests[b].*length; ++i, ++token) {
        for (int head = 0; head < heads; ++head) {
          const std::int64_t within = form_ == Form::bshd ? i * heads + head : head * longest + i;
          std::copy_n(tensor.row(token, head), width, &padded[(b * longest * heads + within) * width]);
        }
      }
    }
    Shape shape{extents_.batch, longest, heads, tensor.columns()};
    if (form_ == Form::bhsd) std::swap(shape[1], shape[2]);
    add(name, storage, shape, padded);
  }

  void add_mask(const DenseTensor& bias) {
    const auto size = [&](Axis axis, std::int64_t whole) {
      return call_.mask->broadcast.has(axis) ? 1 : whole;
    };
    const Shape shape{size(Axis::batch, extents_.batch), size(Axis::head, call_.heads.q),
                      size(Axis::token, extents_.max_q_len), size(Axis::column, extents_.max_kv_len)};
    const bool boolean = call_.mask->type == MaskType::boolean;
    std::vector<std::byte> bytes;
    for (std::int64_t b = 0; b < shape[0]; ++b) {
      const TensorView view = bias_of(call_, extents_, bias, b);
      for (std::int64_t line = 0; line < shape[1] * shape[2]; ++line) {
        for (std::int64_t key = 0; key < shape[3]; ++key) {
          const std::byte* entry = view.address(line % shape[2], line / shape[2], key);
          if (boolean) {
            bytes.push_back(std::byte{load(view.dtype, entry) == 0});
          } else {
            bytes.insert(bytes.end(), entry, entry + bytes_of(view.dtype));
          }
        }
      }
    }
    add("attn_mask", boolean ? Storage{Storage::Kind::boolean, 1} : Storage::of(bias.dtype()), shape, bytes);
  }

  /// Flat, as SGLang and FlashInfer take it.
  void add_tree(const DenseTensor& bias) {
    std::vector<std::byte> seen;
    std::vector<std::int32_t> offsets{0};
    for (std::int64_t b = 0; b < extents_.batch; ++b) {
      const TensorView view = bias_of(call_, extents_, bias, b);
      for (int row = 0; row < call_.requests[b].q_len; ++row) {
        for (int key = 0; key < call_.requests[b].kv_len; ++key)
          seen.push_back(std::byte{view.at(row, 0, key) == 0});
      }
      offsets.push_back(static_cast<std::int32_t>(seen.size()));
    }
    add("custom_mask", {Storage::Kind::boolean, 1}, {std::ssize(seen)}, seen);
    add_ints("mask_indptr", {std::ssize(offsets)}, offsets);
  }

  /// Those of 1 too, so that nobody has to assume them.
  void add_descales(const Fp8& fp8) {
    for (std::size_t i = fp8.with_q ? 0 : 1; i < kDescales.size(); ++i) {
      std::vector<float> descales = fp8.*kDescales.at(i);
      if (descales.empty()) descales = {1};
      add_floats(kDescaleNames.at(i), {std::ssize(descales)}, descales);
    }
  }

  /// Dense, with the axes of the layout. K and V side by side are one axis of `columns`.
  Geometry pool_geometry(bool of_v, int columns) const {
    std::vector<Axis> order = order_of(cache_, of_v);
    if (is_side_by_side(cache_)) std::erase(order, Axis::kv);
    PerAxis sizes;
    sizes[Axis::kv] = 2;
    sizes[Axis::page] = call_.placement.paging->pool_pages;
    sizes[Axis::token] = call_.placement.paging->page_size;
    sizes[Axis::head] = call_.heads.kv;
    sizes[Axis::column] = columns;
    return lay_out({}, order, sizes);
  }

  static Shape shape_of(const Geometry& geometry) {
    Shape shape;
    for (const Axis axis : geometry.axes) shape.push_back(geometry.sizes[axis]);
    return shape;
  }

  void scatter(const DenseTensor& keys, const Geometry& geometry, std::vector<std::byte>& pool) const {
    const int page_size = call_.placement.paging->page_size;
    const std::int64_t width = bytes_of(keys.dtype());
    std::int64_t token = 0;
    for (const Request& request : call_.requests) {
      for (int key = 0; key < request.kv_len; ++key, ++token) {
        const std::int64_t slot = geometry.offset +
                                  request.pages[key / page_size] * geometry.strides[Axis::page] +
                                  key % page_size * geometry.strides[Axis::token];
        for (int head = 0; head < keys.heads(); ++head) {
          const std::int64_t first = slot + head * geometry.strides[Axis::head];
          for (int c = 0; c < keys.columns(); ++c)
            std::copy_n(keys.row(token, head) + c * width, width,
                        &pool[(first + geometry.column_offset(c)) * width]);
        }
      }
    }
  }

  void add_cache(const char* name, const DenseTensor& keys, bool of_v) {
    Geometry geometry = pool_geometry(of_v, keys.columns());
    Shape shape = shape_of(geometry);
    if (cache_ == CacheLayout::vllm_v0 && !of_v) {
      geometry.group = geometry.strides[Axis::token] = std::gcd(keys.columns(), 16 / bytes_of(keys.dtype()));
      geometry.group_stride = geometry.group * geometry.sizes[Axis::token];
      shape = {shape[0], shape[1], keys.columns() / geometry.group, shape[2], geometry.group};
    }
    std::vector<std::byte> pool = filled(keys.dtype(), geometry.span, unused());
    scatter(keys, geometry, pool);
    add(name, Storage::of(keys.dtype()), shape, pool);
  }

  void add_caches(const LogicalInputs& inputs) {
    if (!is_fused(cache_)) {
      add_cache("k", inputs.k, false);
      if (!call_.v_in_k) add_cache("v", inputs.v, true);
      return;
    }
    const int columns = inputs.k.columns();
    Geometry geometry = pool_geometry(false, columns + (is_side_by_side(cache_) ? inputs.v.columns() : 0));
    std::vector<std::byte> pool = filled(inputs.k.dtype(), geometry.span, unused());
    scatter(inputs.k, geometry, pool);
    geometry.offset = is_side_by_side(cache_) ? columns : geometry.strides[Axis::kv];
    scatter(inputs.v, geometry, pool);
    add("kv", Storage::of(inputs.k.dtype()), shape_of(geometry), pool);
  }

  /// Page 0 is spare.
  void add_table() {
    const std::int32_t padding = call_.placement.paging->padding == TablePadding::spare_page ? 0 : -1;
    std::vector<std::int32_t> table;
    for (std::int64_t b = 0; b < extents_.batch; ++b) {
      table.insert(table.end(), call_.requests[b].pages.begin(), call_.requests[b].pages.end());
      table.resize((b + 1) * extents_.table_width, padding);
    }
    add_ints("block_table", {extents_.batch, extents_.table_width}, table);
  }

  const Call& call_;
  Extents extents_;
  Form form_;
  CacheLayout cache_;
  Archive archive_;
};

}  // namespace

Archive exported_inputs(const Call& call, const Contract& contract) {
  return Writer(call, contract).archive();
}

}  // namespace attnfuzz::driver
