// Writes a call's new keys and values to its cache. A block takes one head of one token.
#include "cache.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {
namespace {

constexpr int kThreads = 32;

/// The new row, and the slot that it goes to.
struct NewRow {
  QueryRow query;
  int head;
  int key;
  Slot slot;
};

SIMT_DEVICE void write_plain(const ServingCall& call, const Cache& cache, const Input& source,
                             const NewRow& row, bool is_rotated) {
  const int64_t from = offset_of(source, row.query, row.head);
  const int64_t to = offset_of(cache.data, row.slot, row.head);
  void* target = const_cast<void*>(cache.data.data);
  const int bytes = bytes_of(call.kv_dtype);
  const int64_t position = int64_t{left_pad_of(call, row.query.request)} + row.key;
  for (int column = simt::thread_index(); column < cache.columns; column += kThreads) {
    const int64_t element = to + column * cache.data.column_stride;
    if (is_rotated) {
      store(call.kv_dtype, target, element,
            load_rotated(call, call.kv_dtype, source, from, column, position));
    } else {
      const uint8_t* value =
          static_cast<const uint8_t*>(source.data) + (from + column * source.column_stride) * bytes;
      store_bytes(static_cast<uint8_t*>(target) + element * bytes, bytes, load_bytes(value, bytes));
    }
  }
}

/// Each thread quantises whole blocks of columns.
SIMT_DEVICE void write_scaled(const ServingCall& call, const Cache& cache, const Input& source,
                              const NewRow& row) {
  const Scaling& scaling = call.scaling;
  const ScaledRow target(call, cache, row.slot, row.head);
  const int64_t from = offset_of(source, row.query, row.head);
  const float descale = factor_of(cache.descale, row.query.request, row.head);
  const auto value = [&](int column) {
    return load(call.attention.dtype, source.data, from + column * source.column_stride) / descale;
  };
  for (int block = simt::thread_index(); block < target.blocks(); block += kThreads) {
    const int first = block * cache.block;
    float largest = 0;
    for (int i = 0; i < cache.block; ++i) largest = fmaxf(largest, fabsf(value(first + i)));
    const uint32_t scale_bits = scale_for(scaling, largest);
    store_bytes(target.scale_address(block), bytes_of(scaling.scale), scale_bits);
    const float scale = decode(scaling.scale, scale_bits);
    for (int byte = 0; byte < target.code_bytes(cache.block); ++byte) {
      const auto code = [&](int half) {
        return encode(scaling.code, value(first + target.column_in(byte, half)) / scale);
      };
      target.codes_of(block)[byte] =
          static_cast<uint8_t>(is_nibble(scaling.code) ? code(0) | code(1) << 4U : code(0));
    }
  }
  for (int column = cache.coded + simt::thread_index(); column < cache.columns; column += kThreads)
    store_bytes(target.wide_address(column), 2, simt::from_float<simt::BFloat16>(value(column)).bits);
}

SIMT_KERNEL(kThreads, 1)
void append_kernel(SIMT_CONSTANT(ServingCall) call, int64_t first_block) {
  const Arguments& args = call.attention;
  const int64_t block = first_block + simt::block_index().x;
  if (block / args.kv_heads >= args.cu_seqlens_q[args.batch]) return;
  const QueryRow query = query_row(call, static_cast<int>(block / args.kv_heads));
  const int key = query.kv_len - query.q_len + query.row;
  const NewRow row{query, static_cast<int>(block % args.kv_heads), key, slot_of(call, query.request, key)};
  if (call.scaling.is_on) {
    write_scaled(call, call.k, call.k_new, row);
    write_scaled(call, call.v, call.v_new, row);
  } else {
    write_plain(call, call.k, call.k_new, row, call.rotary.cos != nullptr);
    write_plain(call, call.v, call.v_new, row, false);
  }
}

}  // namespace

Status append(const ServingCall& call) {
  const Arguments& args = call.attention;
  return launch_blocks(append_kernel, {int64_t{args.total_q} * args.kv_heads, kThreads, 0}, args.stream,
                       call);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
