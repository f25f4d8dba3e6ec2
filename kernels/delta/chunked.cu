// The chunked kernel of the delta rule.
//
// A block of four warps takes 64 columns of one head's state. The warps alternate between two stages. First
// each prepares one of the next four chunks in shared memory. Then each takes its own 16 columns through all
// four. A warp keeps its columns transposed, as accumulators of mma, which are also laid out as its left
// operands.
#include "chunk.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

/// A warp's 16 columns of the state by 16 channels, or of a chunk's output or writes by its 16 tokens.
using Square = float[1][2][4];

/// Calls `visit(column, index, element)` for the lane's elements of a square. `index` is a channel or a
/// token.
template <class Visit>
SIMT_DEVICE void for_each_element(Square& square, int lane, Visit visit) {
  SIMT_UNROLL
  for (int e = 0; e < 8; ++e)
    visit(lane / 4 + e % 4 / 2 * 8, e / 4 * 8 + lane % 4 * 2 + e % 2, square[0][e / 4][e % 4]);
}

template <class Element>
SIMT_DEVICE void round_square(const Square& square, uint32_t (&operand)[1][4]) {
  SIMT_UNROLL
  for (int word = 0; word < 4; ++word) {
    const int first = word % 2 * 2;
    operand[0][word] = simt::pack<Element>(square[0][word / 2][first], square[0][word / 2][first + 1]);
  }
}

/// Adds `left` times the transpose of 16 columns of `rows`.
template <class Element, int kWidth>
SIMT_DEVICE void add_product(const uint32_t (&left)[1][4], const Element (&rows)[kChunk][kWidth], int first,
                             int lane, Square& sums) {
  uint32_t right[1][4];
  simt::load_matrices(right, [&](int) { return &rows[lane / 16 * 8 + lane % 8][first + lane / 8 % 2 * 8]; });
  simt::mma<Element>(sums, left, right);
}

/// Takes the warp's columns of the state through one chunk, and gives their output before the scale.
template <class Element, int kSteps>
SIMT_DEVICE void pass_chunk(const Operands<Element, kSteps>& chunk, int k_size, int first_column, int lane,
                            Square (&state)[kSteps], Square& out) {
  uint32_t operand[1][4];
  Square retrieved = {};
  SIMT_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    if (16 * step >= k_size) continue;
    round_square<Element>(state[step], operand);
    add_product(operand, chunk.k_in, 16 * step, lane, retrieved);
    add_product(operand, chunk.q_in, 16 * step, lane, out);
  }
  for_each_element(retrieved, lane, [&](int column, int token, float& value) {
    value = simt::to_float(chunk.beta_v[token][first_column + column]) - value;
  });
  Square writes = {};
  round_square<Element>(retrieved, operand);
  add_product(operand, chunk.t, 0, lane, writes);
  round_square<Element>(writes, operand);
  add_product(operand, chunk.m, 0, lane, out);
  SIMT_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    if (16 * step >= k_size) continue;
    for_each_element(state[step], lane,
                     [&](int, int channel, float& value) { value *= chunk.end_decay[16 * step + channel]; });
    uint32_t keys[1][4];
    simt::load_matrices_transposed(keys,
                                   [&](int) { return &chunk.k_out[lane % 16][16 * step + lane / 16 * 8]; });
    simt::mma<Element>(state[step], operand, keys);
  }
}

/// Calls `visit(offset, element)` for the lane's elements of the state.
template <int kSteps, class Visit>
SIMT_DEVICE void for_whole_state(const DeltaArguments& args, int first_column, int lane,
                                 Square (&state)[kSteps], Visit visit) {
  SIMT_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    if (16 * step >= args.k_size) continue;
    for_each_element(state[step], lane, [&](int column, int channel, float& value) {
      visit(place_in_state(args, 16 * step + channel, first_column + column), value);
    });
  }
}

template <class Element, int kSteps>
SIMT_KERNEL(kChunkWarps* kWarpSize, 3)
void chunked_kernel(SIMT_CONSTANT(DeltaArguments) args, int64_t first_block) {
  const auto block = static_cast<uint32_t>(first_block + simt::block_index().x);
  const uint32_t blocks_per_head = divide_up(args.v_size, kBlockColumns);
  DeltaHead head = name_head(args, block / blocks_per_head);
  read_tables(args, head);
  if (head.slot < 0) return;
  const int lane = simt::thread_index() % kWarpSize;
  const int warp = simt::thread_index() / kWarpSize;
  const int block_column = static_cast<int>(block % blocks_per_head) * kBlockColumns;
  const int warp_column = block_column + 16 * warp;
  const bool has_columns = warp_column < args.v_size;
  auto* chunks = simt::shared_memory<Operands<Element, kSteps>>();

  Square state[kSteps] = {};
  if (has_columns && !head.is_new) {
    const int64_t start = state_of(args, args.initial_state, head.slot, head.head);
    for_whole_state(args, warp_column, lane, state, [&](int offset, float& value) {
      value = load(args.state_dtype, args.initial_state.data, start + offset);
    });
  }
  for (int first = 0; first < head.length; first += kChunkWarps * kChunk) {
    if (first + warp * kChunk < head.length)
      prepare_chunk(args, head, first + warp * kChunk, block_column, lane, chunks[warp]);
    simt::sync_block();
    SIMT_KEEP_LOOP
    for (int chunk = 0; chunk < kChunkWarps && first + chunk * kChunk < head.length && has_columns; ++chunk) {
      Square out = {};
      pass_chunk(chunks[chunk], args.k_size, 16 * warp, lane, state, out);
      for_each_element(out, lane, [&](int column, int index, float value) {
        const int token = first + chunk * kChunk + index;
        if (token >= head.length) return;
        static_cast<Element*>(args.out.data)[row_of(args, args.out, head, token, head.head) +
                                             (warp_column + column) * args.out.column_stride] =
            simt::from_float<Element>(args.scale * value);
      });
    }
    simt::sync_block();
  }
  if (!has_columns || args.final_state.data == nullptr) return;
  const int64_t start = state_of(args, args.final_state, head.slot, head.head);
  for_whole_state(args, warp_column, lane, state, [&](int offset, float value) {
    store(args.state_dtype, args.final_state.data, start + offset, value);
  });
}

bool has_aligned_rows(const Input& tensor) {
  return tensor.column_stride == 1 && reinterpret_cast<std::uintptr_t>(tensor.data) % 8 == 0 &&
         tensor.token_stride % 4 == 0 && tensor.head_stride % 4 == 0 && tensor.page_stride % 4 == 0;
}

template <class Element, int kSteps>
Status launch_chunked(const DeltaArguments& args) {
  const int64_t blocks = int64_t{args.sequences} * args.v_heads * divide_up(args.v_size, kBlockColumns);
  return launch_blocks(chunked_kernel<Element, kSteps>,
                       {blocks, kChunkWarps * kWarpSize, kChunkWarps * sizeof(Operands<Element, kSteps>)},
                       args.stream, args);
}

}  // namespace
}  // namespace detail

Status delta_chunked(const DeltaArguments& arguments) {
  using namespace detail;
  constexpr int kSteps = 8;
  if (Status status = check(arguments, 16 * kSteps); !status.ok()) return status;
  const auto refused = [](const char* reason) { return Status{Status::Code::refused, reason}; };
  if (arguments.dtype == Dtype::fp32) return refused("the chunked kernel takes only fp16 and bf16");
  if (arguments.drafts > 0) return refused("the chunked kernel stores no state after each token");
  if (arguments.k_size % 16 != 0 || arguments.v_size % 16 != 0)
    return refused("k_size and v_size must be multiples of 16");
  if (!has_aligned_rows(arguments.q) || !has_aligned_rows(arguments.k) || !has_aligned_rows(arguments.v))
    return refused("the rows of q, k and v must be contiguous, and aligned to 8 bytes");
  return arguments.dtype == Dtype::fp16 ? launch_chunked<simt::Half, kSteps>(arguments)
                                        : launch_chunked<simt::BFloat16, kSteps>(arguments);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
