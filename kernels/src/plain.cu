// The plain kernel: scalar fp32 arithmetic on any type, head size and strides.
//
// A block processes 8 rows, 32 keys at a time. Its threads change roles between stages: there is one thread
// per key for the scores, one per row for the softmax, and one per column for the sum over V.
#include "refusals.hpp"
#include "softmax.hpp"
#include "tiles.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kRows = 8;
constexpr int kThreads = 32;
constexpr int kKeys = kThreads;

using Column = float[kRows];

/// The arrays `q` and `out` follow this struct and are sized at launch, so small heads need little memory.
struct alignas(sizeof(Column)) Shared {
  Column* q;
  Column* out;                  ///< Not yet normalised.
  float weights[kKeys][kRows];  ///< Scores, until the softmax.
  int64_t v_offsets[kKeys];
  Row rows[kRows];
  float maximum[kRows];
  float sum[kRows];
  float rescale[kRows];  ///< The factor on earlier weights from the latest change of the maximum.
  float tanh_gain;
};

constexpr std::size_t shared_bytes(int qk_size, int v_size) {
  return sizeof(Shared) + (qk_size + v_size) * sizeof(Column);
}
static_assert(shared_bytes(256, 256) <= 28'672, "the most that some GPUs give a block");

SIMT_DEVICE void start_tile(const Call& call, const Tile& tile, Shared& shared) {
  shared.q = reinterpret_cast<Column*>(&shared + 1);
  shared.out = shared.q + call.args.qk_size;
  shared.tanh_gain = tanh_gain_of(call, tile);
}

SIMT_DEVICE void start_row(const Call& call, const Tile& tile, int row, Shared& shared) {
  shared.rows[row] = row_of(call, tile, row, qk_descale_of(call.args, tile));
  shared.maximum[row] = -kInfinity;
  shared.sum[row] = 0;
}

SIMT_DEVICE void load_queries(const Call& call, const Tile& tile, int thread, Shared& shared) {
  const Arguments& args = call.args;
  for (int row = 0; row < kRows; ++row) {
    const int64_t offset = offset_of(args.q, shared.rows[row].token, shared.rows[row].head);
    for (int column = thread; column < args.qk_size; column += kThreads) {
      shared.q[column][row] =
          row < tile.rows ? load_input(call.q_dtype, args.q.data, offset + column * args.q.column_stride) : 0;
    }
    for (int column = thread; column < args.v_size; column += kThreads) shared.out[column][row] = 0;
  }
}

template <bool kFp8>
SIMT_DEVICE void score_key(const Call& call, const Tile& tile, int key, int slot, Shared& shared) {
  const Arguments& args = call.args;
  const KeyOffsets offsets = locate_key(args, tile, key);
  shared.v_offsets[slot] = offsets.v;

  float dots[kRows] = {};
  const int group = args.k_column_group != 0 ? args.k_column_group : args.qk_size;
  for (int first = 0; first < args.qk_size; first += group) {
    const int64_t start = offsets.k + first / group * args.k_group_stride;
    for (int column = first; column < lesser(first + group, args.qk_size); ++column) {
      const float k =
          load_input<kFp8>(call.kv_dtype, args.k.data, start + (column - first) * args.k.column_stride);
      SIMT_UNROLL
      for (int row = 0; row < kRows; ++row) dots[row] += shared.q[column][row] * k;
    }
  }
  SIMT_UNROLL
  for (int row = 0; row < kRows; ++row) {
    float score[] = {dots[row]};
    score_keys(call.scoring, shared.tanh_gain, shared.rows[row].scoring, score, [=](int) { return key; });
    shared.weights[slot][row] = score[0];
  }
  if (args.tree_mask.data == nullptr) return;
  for (int row = 0; row < kRows; ++row) {
    if (tree_row_of(args.tree_mask, tile, shared.rows[row]).hides(key))
      shared.weights[slot][row] = -kInfinity;
  }
}

SIMT_DEVICE void softmax_row(int row, int keys, Shared& shared) {
  float maximum = shared.maximum[row];
  for (int slot = 0; slot < keys; ++slot) maximum = greater(maximum, shared.weights[slot][row]);
  const float shift = shift_for(maximum);
  float sum = 0;
  for (int slot = 0; slot < keys; ++slot) {
    shared.weights[slot][row] = exp2f(shared.weights[slot][row] - shift);
    sum += shared.weights[slot][row];
  }
  shared.rescale[row] = exp2f(shared.maximum[row] - shift);
  shared.sum[row] = shared.sum[row] * shared.rescale[row] + sum;
  shared.maximum[row] = maximum;
}

template <bool kFp8>
SIMT_DEVICE void accumulate_column(const Call& call, int column, int keys, Shared& shared) {
  const Input& values = call.args.v;
  float sums[kRows] = {};
  for (int slot = 0; slot < keys; ++slot) {
    const float v =
        load_input<kFp8>(call.kv_dtype, values.data, shared.v_offsets[slot] + column * values.column_stride);
    SIMT_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row] += shared.weights[slot][row] * v;
  }
  SIMT_UNROLL
  for (int row = 0; row < kRows; ++row)
    shared.out[column][row] = shared.out[column][row] * shared.rescale[row] + sums[row];
}

SIMT_DEVICE void store_row(const Arguments& args, float v_descale, int row, int thread,
                           const Shared& shared) {
  const int token = shared.rows[row].token;
  const int head = shared.rows[row].head;
  const Normalizer normalizer =
      normalize(mass_of(shared.maximum[row], shared.sum[row]), sink_of(args.sinks, head));
  for (int column = thread; column < args.v_size; column += kThreads) {
    store(args.dtype, args.out.data, offset_of(args.out, token, head) + column * args.out.column_stride,
          shared.out[column][row] * normalizer.factor * v_descale);
  }
  if (thread == 0 && args.lse.data != nullptr) element_of(args.lse, token, head) = normalizer.lse;
}

template <bool kFp8>
SIMT_KERNEL(kThreads, 1)
void plain_kernel(SIMT_CONSTANT(Call) call, int64_t first_block) {
  const Tile tile = find_tile<kRows>(call, first_block + simt::block_index().x);
  if (tile.rows == 0) return;
  Shared& shared = *simt::shared_memory<Shared>();
  const int thread = simt::thread_index();

  if (thread == kRows) start_tile(call, tile, shared);
  if (thread < kRows) start_row(call, tile, thread, shared);
  simt::sync_block();
  load_queries(call, tile, thread, shared);
  simt::sync_block();

  const Span span = keys_of(call, tile);
  for (int first = span.begin; first < span.end; first += kKeys) {
    const int keys = lesser(kKeys, span.end - first);
    if (thread < keys) score_key<kFp8>(call, tile, first + thread, thread, shared);
    simt::sync_block();
    if (thread < kRows) softmax_row(thread, keys, shared);
    simt::sync_block();
    for (int column = thread; column < call.args.v_size; column += kThreads)
      accumulate_column<kFp8>(call, column, keys, shared);
    simt::sync_block();
  }
  const float v_descale = v_descale_of(call.args, tile);
  for (int row = 0; row < tile.rows; ++row) store_row(call.args, v_descale, row, thread, shared);
}

}  // namespace
}  // namespace detail

Status plain(const Arguments& arguments) {
  using namespace detail;
  if (Status status = check(arguments); !status.ok() || has_no_rows(arguments)) return status;
  const Call call = call_of(arguments, kRows);
  const Blocks blocks{call.tiles(), kThreads, shared_bytes(arguments.qk_size, arguments.v_size)};
  return launch_blocks(is_fp8(call.kv_dtype) ? plain_kernel<true> : plain_kernel<false>, blocks,
                       arguments.stream, call);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
