#include "cli/export_inputs.hpp"

#include <algorithm>
#include <cmath>

#include "harness/logical.hpp"
#include "problem/shapes.hpp"
#include "recording/settings.hpp"

namespace attnfuzz::cli {
namespace {

using recording::Archive;
using recording::Shape;
using recording::Storage;

class Writer {
 public:
  Writer(const Call& call, const Contract& contract)
      : call_(call), extents_(extents_of(call)), form_(call.placement.form) {
    archive_.metadata =
        recording::metadata_of({call.heads, call.options, contract.conventions, contract.arithmetic});
    archive_.metadata.push_back({"dtype", std::string(name_of(call.dtype))});
    archive_.metadata.push_back({"layout", std::string(name_of(form_))});
    archive_.metadata.push_back({"kv_layout", call.placement.paging ? "pshd" : std::string(name_of(form_))});
    if (call.mask) archive_.metadata.push_back({"masked_rows", "zero"});
  }

  Archive archive() && {
    const LogicalInputs inputs = make_inputs(call_);
    const Heads& heads = call_.heads;
    const bool packed = form_ == Form::thd;
    add_tokens("q", inputs.q, heads.q, &Request::q_len);
    add_lengths(packed, packed ? "cu_seqlens_q" : "seqused_q", &Request::q_len);
    if (call_.placement.paging) {
      add_cache("k", inputs.k);
      add_cache("v", inputs.v);
      add_table();
    } else {
      add_tokens("k", inputs.k, heads.kv, &Request::kv_len);
      add_tokens("v", inputs.v, heads.kv, &Request::kv_len);
    }
    const bool packed_keys = packed && !call_.placement.paging;
    add_lengths(packed_keys, packed_keys ? "cu_seqlens_k" : "seqused_k", &Request::kv_len);
    if (call_.mask) add_mask(inputs.bias);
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

  std::vector<std::byte> filled(std::int64_t elements, float value) const {
    std::vector<std::byte> bytes(elements * bytes_of(call_.dtype));
    for (std::size_t at = 0; at < bytes.size(); at += bytes_of(call_.dtype))
      store(call_.dtype, value, &bytes[at]);
    return bytes;
  }
  float unused() const { return call_.placement.unused == Filler::loud ? 1000 : NAN; }

  void add_tokens(const char* name, const DenseTensor& tensor, std::int64_t heads, int Request::* length) {
    const bool is_q = length == &Request::q_len;
    const Storage storage = Storage::of(call_.dtype);
    if (form_ == Form::thd)
      return add(name, storage, {is_q ? extents_.q_rows : extents_.kv_rows, heads, tensor.columns()},
                 tensor.bytes());
    const std::int64_t longest = is_q ? extents_.max_q_len : extents_.max_kv_len;
    const std::int64_t width = std::int64_t{tensor.columns()} * storage.bytes;
    std::vector<std::byte> padded =
        filled(extents_.batch * longest * heads * tensor.columns(), is_q ? 0 : unused());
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

  void add_cache(const char* name, const DenseTensor& keys) {
    const Paging& paging = *call_.placement.paging;
    const std::int64_t slot_elements = std::int64_t{call_.heads.kv} * keys.columns();
    const std::int64_t slot_bytes = slot_elements * bytes_of(call_.dtype);
    std::vector<std::byte> pool = filled(slot_elements * paging.page_size * paging.pool_pages, unused());
    std::int64_t token = 0;
    for (const Request& request : call_.requests) {
      for (int key = 0; key < request.kv_len; ++key, ++token) {
        const std::int64_t slot =
            std::int64_t{request.pages[key / paging.page_size]} * paging.page_size + key % paging.page_size;
        std::copy_n(keys.row(token, 0), slot_bytes, &pool[slot * slot_bytes]);
      }
    }
    add(name, Storage::of(call_.dtype), {paging.pool_pages, paging.page_size, call_.heads.kv, keys.columns()},
        pool);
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
  Archive archive_;
};

}  // namespace

Archive exported_inputs(const Call& call, const Contract& contract) {
  return Writer(call, contract).archive();
}

}  // namespace attnfuzz::cli
