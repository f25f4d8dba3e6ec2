// The plain backward pass: scalar fp32 arithmetic on any type, head size and strides.
//
// One kernel sums dQ over the keys, and another sums dK and dV over the rows, so no two blocks write to the
// same element. In both, a block keeps 8 lines (rows or keys) in shared memory, and visits the other kind 32
// at a time. There is one thread per visited line for P and dX, and then one per column for the sums.
#include "../src/refusals.hpp"
#include "key_tiles.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kKept = 8;
constexpr int kVisited = 32;

/// One value for each kept line.
using Kept = float[kKept];

/// Arrays with a `Kept` for each column follow this struct. They are sized at launch.
struct alignas(sizeof(Kept)) Visit {
  Kept weights[kVisited];
  Kept dx[kVisited];
  int64_t qk_offsets[kVisited];    ///< Of the visited lines in Q or K.
  int64_t dout_offsets[kVisited];  ///< Of the visited lines, if those are rows.
  RowTerms terms[kKept];           ///< Of the kept lines, if those are rows.
};

/// Fills `columns` with the kept lines in `lines`, and with zeros for the others.
template <class OffsetOf>
SIMT_DEVICE void keep(Dtype dtype, const Input& tensor, int size, Span lines, OffsetOf offset_of_line,
                      Kept* columns) {
  for (int line = 0; line < kKept; ++line) {
    const int64_t offset = lines.holds(line) ? offset_of_line(line) : 0;
    for (int column = simt::thread_index(); column < size; column += kVisited)
      columns[column][line] =
          lines.holds(line) ? load(dtype, tensor.data, offset + column * tensor.column_stride) : 0;
  }
}

SIMT_DEVICE void clear(int size, Kept* columns) {
  for (int column = simt::thread_index(); column < size; column += kVisited) {
    for (float& sum : columns[column]) sum = 0;
  }
}

/// Adds to `dots` the products of the kept lines and the line of `tensor` at `offset`.
SIMT_DEVICE void multiply(Dtype dtype, const Input& tensor, int size, int64_t offset, const Kept* columns,
                          Kept& dots) {
  for (int column = 0; column < size; ++column) {
    const float value = load(dtype, tensor.data, offset + column * tensor.column_stride);
    SIMT_UNROLL
    for (int line = 0; line < kKept; ++line) dots[line] += columns[column][line] * value;
  }
}

/// Adds to `sums` the lines of `tensor` at the first `count` offsets, each times its factors.
SIMT_DEVICE void accumulate(Dtype dtype, const Input& tensor, int size, int count, const int64_t* offsets,
                            const Kept* factors, Kept* sums) {
  for (int column = simt::thread_index(); column < size; column += kVisited) {
    Kept terms = {};
    for (int i = 0; i < count; ++i) {
      const float value = load(dtype, tensor.data, offsets[i] + column * tensor.column_stride);
      SIMT_UNROLL
      for (int line = 0; line < kKept; ++line) terms[line] += factors[i][line] * value;
    }
    SIMT_UNROLL
    for (int line = 0; line < kKept; ++line) sums[column][line] += terms[line];
  }
}

SIMT_DEVICE void store_line(Dtype dtype, const Output& tensor, int size, int64_t offset, const Kept* sums,
                            int line, float factor) {
  for (int column = simt::thread_index(); column < size; column += kVisited)
    store(dtype, tensor.data, offset + column * tensor.column_stride, sums[column][line] * factor);
}

SIMT_DEVICE void differentiate_pair(const BackwardCall& call, const RowTerms& row, int key, float qk,
                                    float dp, int line, Visit& visit) {
  float x[] = {qk};
  float dx[] = {dp};
  differentiate(call, row, x, dx, [=](int) { return key; });
  visit.weights[simt::thread_index()][line] = x[0];
  visit.dx[simt::thread_index()][line] = dx[0];
}

SIMT_KERNEL(kVisited, 1)
void plain_dq_kernel(SIMT_CONSTANT(BackwardCall) call, int64_t first_block) {
  const Tile tile = find_tile<kKept>(call, first_block + simt::block_index().x);
  if (tile.rows == 0) return;
  const Arguments& args = call.args;
  const int thread = simt::thread_index();
  Visit& visit = *simt::shared_memory<Visit>();
  Kept* q = reinterpret_cast<Kept*>(&visit + 1);
  Kept* dout = q + args.qk_size;
  Kept* dq = dout + args.v_size;

  const Span rows{0, tile.rows};
  keep(
      args.dtype, args.q, args.qk_size, rows, [&](int row) { return row_offset(call, tile, args.q, row); },
      q);
  keep(
      args.dtype, call.dout, args.v_size, rows,
      [&](int row) { return row_offset(call, tile, call.dout, row); }, dout);
  clear(args.qk_size, dq);
  if (thread < kKept)
    visit.terms[thread] = thread < tile.rows ? call.terms[workspace_row(call, tile, thread)] : RowTerms{};
  simt::sync_block();

  const Span keys = keys_of(call, tile);
  for (int first = keys.begin; first < keys.end; first += kVisited) {
    const int count = lesser(kVisited, keys.end - first);
    if (thread < count) {
      const int key = first + thread;
      visit.qk_offsets[thread] = key_offset(tile, args.k, key);
      Kept qk = {};
      Kept dp = {};
      multiply(args.dtype, args.k, args.qk_size, visit.qk_offsets[thread], q, qk);
      multiply(args.dtype, args.v, args.v_size, key_offset(tile, args.v, key), dout, dp);
      SIMT_UNROLL
      for (int row = 0; row < kKept; ++row)
        differentiate_pair(call, visit.terms[row], key, qk[row], dp[row], row, visit);
    }
    simt::sync_block();
    accumulate(args.dtype, args.k, args.qk_size, count, visit.qk_offsets, visit.dx, dq);
    simt::sync_block();
  }
  for (int row = 0; row < tile.rows; ++row)
    store_line(args.dtype, call.dq, args.qk_size, row_offset(call, tile, call.dq, row), dq, row,
               args.softmax_scale);
}

SIMT_KERNEL(kVisited, 1)
void plain_dkv_kernel(SIMT_CONSTANT(KeyCall) call, int64_t first_block) {
  const KeyTile found = find_key_tile<kKept>(call, first_block + simt::block_index().x);
  const Tile& tile = found.rows;
  const int first_key = found.keys.begin;
  if (first_key == found.keys.end) return;
  const Arguments& args = call.args;
  const int thread = simt::thread_index();
  Visit& visit = *simt::shared_memory<Visit>();
  Kept* k = reinterpret_cast<Kept*>(&visit + 1);
  Kept* v = k + args.qk_size;
  Kept* dk = v + args.v_size;
  Kept* dv = dk + args.qk_size;

  const Span seen{found.seen.begin - first_key, found.seen.end - first_key};
  keep(
      args.dtype, args.k, args.qk_size, seen, [&](int i) { return key_offset(tile, args.k, first_key + i); },
      k);
  keep(
      args.dtype, args.v, args.v_size, seen, [&](int i) { return key_offset(tile, args.v, first_key + i); },
      v);
  clear(args.qk_size, dk);
  clear(args.v_size, dv);
  simt::sync_block();

  for (int first = 0; first < tile.rows; first += kVisited) {
    const int count = lesser(kVisited, tile.rows - first);
    if (thread < count) {
      const int row = first + thread;
      const RowTerms terms = call.terms[workspace_row(call, tile, row)];
      visit.qk_offsets[thread] = row_offset(call, tile, args.q, row);
      visit.dout_offsets[thread] = row_offset(call, tile, call.dout, row);
      Kept qk = {};
      Kept dp = {};
      multiply(args.dtype, args.q, args.qk_size, visit.qk_offsets[thread], k, qk);
      multiply(args.dtype, call.dout, args.v_size, visit.dout_offsets[thread], v, dp);
      SIMT_UNROLL
      for (int i = 0; i < kKept; ++i) differentiate_pair(call, terms, first_key + i, qk[i], dp[i], i, visit);
    }
    simt::sync_block();
    accumulate(args.dtype, args.q, args.qk_size, count, visit.qk_offsets, visit.dx, dk);
    accumulate(args.dtype, call.dout, args.v_size, count, visit.dout_offsets, visit.weights, dv);
    simt::sync_block();
  }
  for (int key = first_key; key < found.keys.end; ++key) {
    const int line = key - first_key;
    store_line(args.dtype, call.dk, args.qk_size, key_offset(tile, call.dk, key), dk, line,
               args.softmax_scale);
    store_line(args.dtype, call.dv, args.v_size, key_offset(tile, call.dv, key), dv, line, 1);
  }
}

}  // namespace
}  // namespace detail

Status plain_backward(const BackwardArguments& arguments) {
  using namespace detail;
  const Arguments& args = arguments.forward;
  if (Status status = check(arguments); !status.ok()) return status;
  if (Status status = prepare_rows(arguments, /*vectors*/ false, /*atomic*/ false); !status.ok())
    return status;

  const KeyCall call{backward_call_of(arguments, kKept), key_grid_of(arguments, kKept)};
  const std::size_t dq_bytes = sizeof(Visit) + (2 * args.qk_size + args.v_size) * sizeof(Kept);
  const std::size_t dkv_bytes = dq_bytes + args.v_size * sizeof(Kept);
  Status status = launch_blocks(plain_dkv_kernel, {call.key_tiles(), kVisited, dkv_bytes}, args.stream, call);
  if (!status.ok()) return status;
  return launch_blocks(plain_dq_kernel, {call.tiles(), kVisited, dq_bytes}, args.stream,
                       static_cast<const BackwardCall&>(call));
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
