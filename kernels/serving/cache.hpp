// Finds a request's rows and keys, and the codes and scales of one key.
#pragma once

#include "codes.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

/// K or V, with the sizes of its rows.
struct Cache {
  Input data;
  Input scales;
  Descale descale;
  int columns;
  int coded;  ///< The columns that have codes. The others are bf16.
  int block;
  bool is_interleaved;
};

struct ServingCall : ServingArguments {
  Dtype q_dtype;
  Dtype kv_dtype;
  Cache k;
  Cache v;
};

/// One query row.
struct QueryRow {
  int request;
  int row;    ///< Within the request.
  int token;  ///< On the token axis of Q and of the outputs.
  int q_len;
  int kv_len;
};

/// `index` counts the rows of all requests, and is below cu_seqlens_q[batch].
SIMT_DEVICE QueryRow query_row(const ServingCall& call, int index) {
  const Arguments& args = call.attention;
  int request = 0;
  for (int end = args.batch - 1; request < end;) {
    const int middle = request + (end - request) / 2;
    if (args.cu_seqlens_q[middle + 1] > index) {
      end = middle;
    } else {
      request = middle + 1;
    }
  }
  const int row = index - args.cu_seqlens_q[request];
  return {request, row, call.is_dense ? row : index,
          args.cu_seqlens_q[request + 1] - args.cu_seqlens_q[request],
          args.seqused_k != nullptr ? args.seqused_k[request]
                                    : args.cu_seqlens_k[request + 1] - args.cu_seqlens_k[request]};
}

template <class Void>
SIMT_DEVICE int64_t offset_of(const Tensor<Void>& tensor, const QueryRow& query, int head) {
  return query.request * tensor.page_stride + offset_of(tensor, query.token, head);
}

SIMT_DEVICE int left_pad_of(const ServingCall& call, int request) {
  return call.cache_leftpad != nullptr ? call.cache_leftpad[request] : 0;
}

/// A key's page, or its row of a dense cache, and its index along the token axis.
struct Slot {
  int64_t outer;
  int64_t token;
};

SIMT_DEVICE Slot slot_of(const ServingCall& call, int request, int key) {
  const BlockTable& table = call.attention.block_table;
  if (table.page_size > 0)
    return {table.data[request * table.request_stride + key / table.page_size * table.entry_stride],
            key % table.page_size};
  if (!call.is_dense) return {0, call.attention.cu_seqlens_k[request] + key};
  return {call.cache_batch_idx != nullptr ? call.cache_batch_idx[request] : request,
          left_pad_of(call, request) + key};
}

SIMT_DEVICE int64_t offset_of(const Input& tensor, const Slot& slot, int head) {
  return slot.outer * tensor.page_stride + offset_of(tensor, slot.token, head);
}

/// One head of one key in a scaled cache.
class ScaledRow {
 public:
  SIMT_DEVICE ScaledRow(const ServingCall& call, const Cache& cache, const Slot& slot, int head)
      : scaling_(call.scaling), cache_(cache), slot_(slot.token) {
    using enum Scaling::Place;
    const int scale_bytes = blocks() * bytes_of(scaling_.scale);
    codes_ = bytes(cache.data) + offset_of(cache.data, slot, head);
    if (scaling_.place == page_end) {
      const int heads = call.attention.kv_heads;
      const int64_t data_bytes = code_bytes(cache.coded) + 2 * (cache.columns - cache.coded);
      const int64_t index = slot.token * heads + head;
      uint8_t* page = bytes(cache.data) + slot.outer * cache.data.page_stride;
      codes_ = page + index * data_bytes;
      scales_ = page + data_bytes * heads * call.attention.block_table.page_size +
                index * divide_up(scale_bytes, 8) * 8;
    } else if (scaling_.place == apart || scaling_.place == interleaved) {
      const Slot first{slot.outer, cache.is_interleaved ? 0 : slot.token};
      scales_ = bytes(cache.scales) + offset_of(cache.scales, first, head) * bytes_of(scaling_.scale);
    } else {
      scales_ = codes_ + (scaling_.place == after_codes ? code_bytes(cache.coded) : 0);
    }
    const bool has_scales_inside = scaling_.place == after_codes || scaling_.place == before_each_block;
    wide_ = codes_ + code_bytes(cache.coded) + (has_scales_inside ? scale_bytes : 0);
  }

  SIMT_DEVICE int blocks() const { return cache_.coded / cache_.block; }
  SIMT_DEVICE int code_bytes(int columns) const { return is_nibble(scaling_.code) ? columns / 2 : columns; }

  SIMT_DEVICE uint8_t* scale_address(int block) const {
    int64_t index = block;
    if (cache_.is_interleaved) {
      const int64_t flat = slot_ / 4 * 4 * blocks() + int64_t{4} * block + slot_ % 4;
      index = flat / blocks() * cache_.scales.token_stride + flat % blocks();
    }
    return scales_ + index * bytes_of(scaling_.scale) +
           (is_blockwise() ? block * code_bytes(cache_.block) : 0);
  }
  SIMT_DEVICE float scale(int block) const {
    return decode(scaling_.scale, load_bytes(scale_address(block), bytes_of(scaling_.scale)));
  }

  SIMT_DEVICE uint8_t* codes_of(int block) const {
    return codes_ + int64_t{block} * code_bytes(cache_.block) +
           (is_blockwise() ? (block + 1) * bytes_of(scaling_.scale) : 0);
  }
  /// The index in its block of the column whose code is in nibble `half` of byte `byte`.
  SIMT_DEVICE int column_in(int byte, int half) const {
    if (!is_nibble(scaling_.code)) return byte;
    return scaling_.code == Code::e2m1 ? 2 * byte + half : byte + half * cache_.block / 2;
  }
  SIMT_DEVICE float code(int block, int index) const {
    const uint8_t* codes = codes_of(block);
    if (!is_nibble(scaling_.code)) return decode(scaling_.code, codes[index]);
    const int half = cache_.block / 2;
    const bool is_paired = scaling_.code == Code::e2m1;
    const bool is_high = is_paired ? index % 2 == 1 : index >= half;
    return decode(scaling_.code, codes[is_paired ? index / 2 : index % half] >> (is_high ? 4U : 0U));
  }

  SIMT_DEVICE uint8_t* wide_address(int column) const { return wide_ + 2 * int64_t{column - cache_.coded}; }
  SIMT_DEVICE float value(int column) const {
    if (column < cache_.coded)
      return code(column / cache_.block, column % cache_.block) * scale(column / cache_.block);
    return simt::to_float(simt::BFloat16{static_cast<std::uint16_t>(load_bytes(wide_address(column), 2))});
  }

 private:
  /// Only an appending call writes through these pointers.
  static SIMT_DEVICE uint8_t* bytes(const Input& tensor) {
    return static_cast<uint8_t*>(const_cast<void*>(tensor.data));
  }
  SIMT_DEVICE bool is_blockwise() const { return scaling_.place == Scaling::Place::before_each_block; }

  const Scaling& scaling_;
  const Cache& cache_;
  int64_t slot_;
  uint8_t* codes_;
  uint8_t* scales_;
  uint8_t* wide_;
};

/// Loads a column of a row of Q or of the new keys, rotated for `position` and rounded to its type.
SIMT_DEVICE float load_rotated(const ServingCall& call, Dtype dtype, const Input& tensor, int64_t offset,
                               int column, int64_t position) {
  const Rotary& rotary = call.rotary;
  const auto at = [&](int c) { return load_input(dtype, tensor.data, offset + c * tensor.column_stride); };
  if (rotary.cos == nullptr || column >= rotary.size) return at(column);
  const int pairs = rotary.size / 2;
  const bool is_second = rotary.interleaved ? column % 2 == 1 : column >= pairs;
  const int distance = rotary.interleaved ? 1 : pairs;
  const int64_t entry = position * pairs + (rotary.interleaved ? column / 2 : column % pairs);
  const float other = is_second ? at(column - distance) : -at(column + distance);
  const float turned = at(column) * load(dtype, rotary.cos, entry) + other * load(dtype, rotary.sin, entry);
  if (dtype == Dtype::fp16) return simt::to_float(simt::from_float<simt::Half>(turned));
  return dtype == Dtype::bf16 ? simt::to_float(simt::from_float<simt::BFloat16>(turned)) : turned;
}

/// Writes the new keys and values to the cache.
Status append(const ServingCall& call);

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
