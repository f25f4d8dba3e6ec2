// The kernels that visit each row once, before and after the products of a backward pass.
#include "../src/refusals.hpp"
#include "gradients.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kPassRows = 16;
constexpr int kLanesPerRow = 4;
constexpr int kPassThreads = kPassRows * kLanesPerRow;

struct alignas(16) Floats4 {
  float of[4];
};

template <class Element>
struct alignas(16) Elements8 {
  Element of[8];
};

/// One lane's part of dO . O, from elements of any type with any strides.
struct ScalarDot {
  static SIMT_DEVICE float of(const BackwardCall& call, int64_t out, int64_t dout, int part) {
    const Arguments& args = call.args;
    float sum = 0;
    for (int column = part; column < args.v_size; column += kLanesPerRow) {
      sum += load(args.dtype, args.out.data, out + column * args.out.column_stride) *
             load(args.dtype, call.dout.data, dout + column * call.dout.column_stride);
    }
    return sum;
  }
};

template <class Element>
struct VectorDot {
  static SIMT_DEVICE float of(const BackwardCall& call, int64_t out, int64_t dout, int part) {
    const auto piece = [](const void* data, int64_t offset) {
      return simt::load_vector<Elements8<Element>>(static_cast<const Element*>(data) + offset);
    };
    float sum = 0;
    for (int column = 8 * part; column < call.args.v_size; column += 8 * kLanesPerRow) {
      const Elements8<Element> a = piece(call.args.out.data, out + column);
      const Elements8<Element> b = piece(call.dout.data, dout + column);
      SIMT_UNROLL
      for (int i = 0; i < 8; ++i) sum += simt::to_float(a.of[i]) * simt::to_float(b.of[i]);
    }
    return sum;
  }
};

SIMT_DEVICE RowTerms terms_of(const BackwardCall& call, const Row& row, float dot) {
  const float lse = element_of(call.args.lse, row.token, row.head);
  // With neither keys nor a sink, nothing depends on the row, and its dLSE need not be finite.
  if (lse == -kInfinity) return {0, 0, 0, row.scoring};
  const float dlse = call.dlse.data != nullptr ? element_of(call.dlse, row.token, row.head) : 0;
  return {shift_for(static_cast<float>(lse * kLog2E)), dot - dlse,
          static_cast<float>(temperature_at(call.args, row.scoring.position)), row.scoring};
}

template <class Dot>
SIMT_KERNEL(kPassThreads, 1)
void terms_kernel(SIMT_CONSTANT(BackwardCall) call, int64_t first_block) {
  const Tile tile = find_tile<kPassRows>(call, first_block + simt::block_index().x);
  if (tile.rows == 0) return;
  const int row = simt::thread_index() / kLanesPerRow;
  const int part = simt::thread_index() % kLanesPerRow;

  float dot = 0;
  if (row < tile.rows)
    dot = Dot::of(call, row_offset(call, tile, call.args.out, row), row_offset(call, tile, call.dout, row),
                  part);
  for (int distance = 1; distance < kLanesPerRow; distance *= 2) dot += simt::shuffle_xor(dot, distance);
  if (row >= tile.rows) return;

  const int64_t index = workspace_row(call, tile, row);
  if (part == 0) call.terms[index] = terms_of(call, row_of(call, tile, row), dot);
  if (call.dq_sums == nullptr) return;
  const int columns = sum_columns(call.args.qk_size);
  for (int column = 4 * part; column < columns; column += 4 * kLanesPerRow)
    simt::store_vector(call.dq_sums + index * columns + column, Floats4{});
}

/// A warp sums -exp(sink - LSE) * delta over all the rows of one head, always in the same order.
SIMT_KERNEL(kWarpSize, 1)
void sinks_kernel(SIMT_CONSTANT(BackwardCall) call, int64_t first_block) {
  const Arguments& args = call.args;
  const auto head = static_cast<int>(first_block + simt::block_index().x);
  const float sink = call.slots == 0 ? -kInfinity : sink_of(args.sinks, head);
  float sum = 0;
  if (sink != -kInfinity) {
    const int64_t end = args.cu_seqlens_q[args.batch];
    for (int64_t token = int64_t{args.cu_seqlens_q[0]} + simt::thread_index(); token < end;
         token += kWarpSize) {
      const int64_t index =
          workspace_row(call, head / call.group, static_cast<int>(token)) + head % call.group;
      sum -= expf(sink - element_of(args.lse, token, head)) * call.terms[index].delta;
    }
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) sum += simt::shuffle_xor(sum, distance);
  if (simt::thread_index() == 0) call.dsinks[head] = sum;
}

/// Of each 16 columns, `dq_sums` holds 0, 1, 8, 9, then 2, 3, 10, 11, and so on, as the lanes of an mma do.
template <class Element>
SIMT_KERNEL(kPassThreads, 1)
void finish_kernel(SIMT_CONSTANT(BackwardCall) call, int64_t first_block) {
  const Tile tile = find_tile<kPassRows>(call, first_block + simt::block_index().x);
  const int row = simt::thread_index() / kLanesPerRow;
  if (row >= tile.rows) return;
  const int size = call.args.qk_size;
  const float scale = call.args.softmax_scale;
  const float* sums = call.dq_sums + workspace_row(call, tile, row) * sum_columns(size);
  auto* dq = static_cast<Element*>(call.dq.data) + row_offset(call, tile, call.dq, row);
  for (int column = simt::thread_index() % kLanesPerRow * kSumGranule; column < size;
       column += kLanesPerRow * kSumGranule) {
    simt::Bytes16 low;
    simt::Bytes16 high;
    SIMT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto four = simt::load_vector<Floats4>(sums + (column + 4 * i));
      low.words[i] = simt::pack<Element>(four.of[0] * scale, four.of[1] * scale);
      high.words[i] = simt::pack<Element>(four.of[2] * scale, four.of[3] * scale);
    }
    simt::store_vector(dq + column, low);
    if (column + 8 < size) simt::store_vector(dq + column + 8, high);
  }
}

}  // namespace

Status prepare_rows(const BackwardArguments& args, bool vectors, bool atomic) {
  if (Status status = check_workspace(args.forward, backward_workspace_size(args)); !status.ok())
    return status;
  const BackwardCall call = backward_call_of(args, kPassRows, atomic);
  const auto vector_kernel = args.forward.dtype == Dtype::fp16 ? terms_kernel<VectorDot<simt::Half>>
                                                               : terms_kernel<VectorDot<simt::BFloat16>>;
  Status status = launch_blocks(vectors ? vector_kernel : terms_kernel<ScalarDot>,
                                {call.tiles(), kPassThreads, 0}, args.forward.stream, call);
  if (!status.ok() || args.dsinks == nullptr) return status;
  return launch_blocks(sinks_kernel, {args.forward.q_heads, kWarpSize, 0}, args.forward.stream, call);
}

Status finish_dq(const BackwardArguments& args) {
  const BackwardCall call = backward_call_of(args, kPassRows, true);
  return launch_blocks(
      args.forward.dtype == Dtype::fp16 ? finish_kernel<simt::Half> : finish_kernel<simt::BFloat16>,
      {call.tiles(), kPassThreads, 0}, args.forward.stream, call);
}

}  // namespace detail

std::size_t backward_workspace_size(const BackwardArguments& arguments) {
  using namespace detail;
  const Arguments& args = arguments.forward;
  const auto rows = clamped<int64_t>(int64_t{args.total_q} * args.q_heads, 0, kMaxRows);
  return rows * (sizeof(RowTerms) + sum_columns(clamped(args.qk_size, 0, kMaxQkSize)) * sizeof(float));
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
