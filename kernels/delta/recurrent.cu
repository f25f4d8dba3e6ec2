// The recurrent kernel of the delta rule.
//
// The columns of a state never mix, so a warp keeps a few of them in registers for all of a sequence's
// tokens. A lane holds blocks of 4 x 4 elements, so its accesses to memory are 16 bytes wide in both orders
// of the state's axes. The four warps of a block share the work of preparing a token: one takes Q, one K, one
// the gate, and one V with beta.
#include "head.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

/// What each warp of a block prepares.
enum Part : std::uint8_t { kQ, kK, kGate, kV, kParts };

/// How far ahead states are prefetched. That is 4 MiB with heads of 128. At 10 MiB it was slower than no
/// prefetch.
constexpr int kHeadsAhead = 64;

/// How a warp divides its part of a state whose keys have up to kKeySize elements.
template <bool kIsVFirst, bool kIsWide, int kKeySize, int kMostRowLanes = kIsVFirst ? 16 : 8>
struct Shape {
  static constexpr bool kVFirst = kIsVFirst;
  /// The states are fp32, and each block's rows are whole and aligned.
  static constexpr bool kWide = kIsWide;
  /// So many lanes share each four columns. More make a warp quicker, but [K, V] needs wide rows to load
  /// well.
  static constexpr int kRowLanes = lesser(kMostRowLanes, kKeySize / 4);
  static constexpr int kColumnLanes = kWarpSize / kRowLanes;
  static constexpr int kBlockColumns = 4 * kColumnLanes * kParts;
  static constexpr int kBandRows = 4 * kRowLanes;  ///< A lane has one block in each band of this many rows.
  static constexpr int kBands = kKeySize / kBandRows;
  /// A lane prepares so many elements of a token.
  static constexpr int kPieces = greater(kKeySize, kBlockColumns) / kWarpSize;
  /// Whether a warp reads only 32 bytes of each row of [K, V], while other warps read the rest.
  static constexpr bool kHasShortRuns = !kVFirst && kColumnLanes <= 2;
  static constexpr int kBlocksPerSm = !kWide || kBands > 4 ? 1 : kBands > 2 ? 4 : 5;
};

struct alignas(16) Four {
  float at[4];
};

struct Recurrent {
  DeltaArguments args;
  Input parts[kParts];
  int sequences_ahead = divide_up(kHeadsAhead, args.v_heads);
};

/// A lane's part of a state.
template <class S>
struct Tile {
  int first_row;  ///< In the first band.
  int first_column;
  float at[S::kBands][4][4];  ///< By band, row and column.
};

/// What a lane has loaded of a token. The conversions come later, so that the loads need not be waited for.
template <class S>
struct Fetched {
  uint32_t at[S::kPieces];
  uint32_t beta;
};

/// Q and K after normalising, with the scale in Q; the decays; and the block's columns of V.
template <class S>
struct Token {
  Four parts[kParts][S::kPieces * kWarpSize / 4];
  float beta;
};

SIMT_DEVICE uint32_t load_bits(Dtype dtype, const void* data, int64_t offset) {
  return dtype == Dtype::fp32 ? static_cast<const uint32_t*>(data)[offset]
                              : static_cast<const std::uint16_t*>(data)[offset];
}

SIMT_DEVICE float from_bits(Dtype dtype, uint32_t bits) {
  if (dtype == Dtype::fp16) return simt::to_float(simt::Half{static_cast<std::uint16_t>(bits)});
  const uint32_t wide = dtype == Dtype::bf16 ? bits << 16U : bits;
  float value;
  memcpy(&value, &wide, sizeof value);
  return value;
}

SIMT_DEVICE int own_part() { return simt::thread_index() / kWarpSize; }
SIMT_DEVICE int own_lane() { return simt::thread_index() % kWarpSize; }
SIMT_DEVICE Dtype own_dtype(const DeltaArguments& args) {
  return own_part() == kGate ? args.gate_dtype : args.dtype;
}

template <class S>
SIMT_DEVICE Fetched<S> fetch(const Recurrent& call, const DeltaHead& head, int token, int block_column) {
  const DeltaArguments& args = call.args;
  const int part = own_part();
  const Input& tensor = call.parts[part];
  const int first = (part == kV ? block_column : 0) + own_lane();
  const int end = part == kV ? lesser(block_column + S::kBlockColumns, args.v_size) : args.k_size;
  int64_t offset =
      row_of(args, tensor, head, token, part <= kK ? head.qk_head : head.head) + first * tensor.column_stride;
  Fetched<S> fetched{};
  SIMT_UNROLL
  for (int piece = 0; piece < S::kPieces; ++piece, offset += kWarpSize * tensor.column_stride) {
    if (first + piece * kWarpSize < end) fetched.at[piece] = load_bits(own_dtype(args), tensor.data, offset);
  }
  if (part == kV)
    fetched.beta =
        load_bits(args.beta_dtype, args.beta.data, row_of(args, args.beta, head, token, head.head));
  return fetched;
}

template <class S>
SIMT_DEVICE void prepare(const DeltaArguments& args, const DeltaHead& head, const Fetched<S>& fetched,
                         Token<S>& token) {
  const int part = own_part();
  const int lane = own_lane();
  float values[S::kPieces];
  float squares = 0;
  SIMT_UNROLL
  for (int piece = 0; piece < S::kPieces; ++piece) {
    values[piece] = from_bits(own_dtype(args), fetched.at[piece]);
    squares += values[piece] * values[piece];
  }
  float factor = 1;
  if (part <= kK) {
    SIMT_UNROLL
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      squares += simt::shuffle_xor(squares, distance);
    factor = norm_factor(args, squares) * (part == kQ ? args.scale : 1);
  } else if (part == kGate) {
    SIMT_UNROLL
    for (int piece = 0; piece < S::kPieces; ++piece) {
      const int channel = lesser(piece * kWarpSize + lane, args.k_size - 1);
      values[piece] = simt::fast_exp2(activated_gate(args, values[piece], head.head, channel));
    }
  } else if (lane == 0) {
    token.beta = activated_beta(args, from_bits(args.beta_dtype, fetched.beta));
  }
  SIMT_UNROLL
  for (int piece = 0; piece < S::kPieces; ++piece)
    token.parts[part][8 * piece + lane / 4].at[lane % 4] = factor * values[piece];
}

/// Calls `visit(offset, count, element)` for each four of a lane's elements that are neighbours in memory.
/// Only `count` of them lie inside the state, and element(n) is the register of the n-th.
template <class S, class Visit>
SIMT_DEVICE void for_each_run(const DeltaArguments& args, Tile<S>& tile, Visit visit) {
  SIMT_UNROLL
  for (int run = 0; run < 4 * S::kBands; ++run) {
    const int row = run / 4 * S::kBandRows + tile.first_row + (S::kVFirst ? 0 : run % 4);
    const int column = tile.first_column + (S::kVFirst ? run % 4 : 0);
    const int count = row >= args.k_size || column >= args.v_size ? 0
                      : S::kVFirst                                ? args.k_size - row
                                                                  : args.v_size - column;
    visit(S::kVFirst ? column * args.k_size + row : row * args.v_size + column, count, [&](int n) -> float& {
      return S::kVFirst ? tile.at[run / 4][n][run % 4] : tile.at[run / 4][run % 4][n];
    });
  }
}

template <class S>
SIMT_DEVICE void load_state(const DeltaArguments& args, const DeltaHead& head, Tile<S>& tile) {
  const void* data = args.initial_state.data;
  const int64_t start = state_of(args, args.initial_state, head.slot, head.head);
  if (S::kWide) {
    return for_each_run(args, tile, [&](int offset, int count, auto element) {
      const float* source = static_cast<const float*>(data) + start + offset;
      Four run{};
      if (count > 0)
        run = S::kHasShortRuns ? simt::load_with_neighbours<Four>(source) : simt::load_vector<Four>(source);
      SIMT_UNROLL
      for (int n = 0; n < 4; ++n) element(n) = run.at[n];
    });
  }
  for_each_run(args, tile, [&](int offset, int count, auto element) {
    SIMT_UNROLL
    for (int n = 0; n < 4; ++n) element(n) = n < count ? load(args.state_dtype, data, start + offset + n) : 0;
  });
}

template <class S>
SIMT_DEVICE void store_state(const DeltaArguments& args, const DeltaHead& head, int64_t slot, Tile<S>& tile) {
  if (slot < 0) return;
  void* data = args.final_state.data;
  const int64_t start = state_of(args, args.final_state, slot, head.head);
  if (S::kWide) {
    return for_each_run(args, tile, [&](int offset, int count, auto element) {
      if (count > 0)
        simt::store_vector(static_cast<float*>(data) + start + offset,
                           Four{{element(0), element(1), element(2), element(3)}});
    });
  }
  for_each_run(args, tile, [&](int offset, int count, auto element) {
    SIMT_UNROLL
    for (int n = 0; n < 4; ++n) {
      if (n < count) store(args.state_dtype, data, start + offset + n, element(n));
    }
  });
}

/// Starts to bring the same head's state of a later sequence into L2. DRAM then gets a steady stream of
/// reads, whatever the blocks are doing. A block takes as large a share of it as it has of its own.
template <class S>
SIMT_DEVICE void prefetch_state(const Recurrent& call, DeltaHead head, int block_column) {
  const DeltaArguments& args = call.args;
  if (head.sequence >= args.sequences - call.sequences_ahead) return;
  head.sequence += call.sequences_ahead;
  read_tables(args, head);
  if (head.slot < 0 || head.is_new) return;
  const float* state = static_cast<const float*>(args.initial_state.data) +
                       state_of(args, args.initial_state, head.slot, head.head);
  constexpr int kLine = 128 / sizeof(float);
  const int end = lesser(block_column + S::kBlockColumns, args.v_size) * args.k_size;
  SIMT_KEEP_LOOP
  for (int i = block_column * args.k_size + simt::thread_index() * kLine; i < end;
       i += kParts * kWarpSize * kLine)
    simt::prefetch(state + i);
}

/// Calls `visit(of_first, of_second, row)` for each of a lane's rows, with that row's elements of two parts.
template <class S, class Visit>
SIMT_DEVICE void for_each_row(const Token<S>& token, Part first, Part second, Tile<S>& tile, Visit visit) {
  SIMT_UNROLL
  for (int band = 0; band < S::kBands; ++band) {
    const Four of_first = token.parts[first][band * S::kRowLanes + tile.first_row / 4];
    const Four of_second = token.parts[second][band * S::kRowLanes + tile.first_row / 4];
    SIMT_UNROLL
    for (int i = 0; i < 4; ++i) visit(of_first.at[i], of_second.at[i], tile.at[band][i]);
  }
}

/// Adds up the sums of the lanes that share four columns.
template <class S>
SIMT_DEVICE void sum_over_rows(Four& sums) {
  SIMT_UNROLL
  for (int distance = 1; distance < S::kRowLanes; distance *= 2) {
    const Four other = simt::shuffle_xor(sums, S::kVFirst ? distance : S::kColumnLanes * distance);
    SIMT_UNROLL
    for (int j = 0; j < 4; ++j) sums.at[j] += other.at[j];
  }
}

/// Takes the lane's part of the state through one token, and returns the output of its columns.
template <class S>
SIMT_DEVICE Four step(const Token<S>& token, Tile<S>& tile) {
  Four retrieved{};
  for_each_row(token, kGate, kK, tile, [&](float decay, float k, float(&row)[4]) {
    SIMT_UNROLL
    for (int j = 0; j < 4; ++j) retrieved.at[j] += k * (row[j] *= decay);
  });
  sum_over_rows<S>(retrieved);
  Four write = token.parts[kV][tile.first_column % S::kBlockColumns / 4];
  SIMT_UNROLL
  for (int j = 0; j < 4; ++j) write.at[j] = token.beta * (write.at[j] - retrieved.at[j]);
  Four out{};
  for_each_row(token, kK, kQ, tile, [&](float k, float q, float(&row)[4]) {
    SIMT_UNROLL
    for (int j = 0; j < 4; ++j) out.at[j] += q * (row[j] += k * write.at[j]);
  });
  sum_over_rows<S>(out);
  return out;
}

/// Each of the first four lanes that share the columns stores one of them.
template <class S>
SIMT_DEVICE void store_output(const DeltaArguments& args, const DeltaHead& head, int token,
                              const Tile<S>& tile, const Four& out) {
  const int j = tile.first_row / 4;
  if (j >= 4 || tile.first_column + j >= args.v_size) return;
  store(args.dtype, args.out.data,
        row_of(args, args.out, head, token, head.head) + (tile.first_column + j) * args.out.column_stride,
        j < 2 ? (j == 0 ? out.at[0] : out.at[1]) : (j == 2 ? out.at[2] : out.at[3]));
}

template <class S>
SIMT_KERNEL(kParts* kWarpSize, S::kBlocksPerSm)
void recurrent_kernel(SIMT_CONSTANT(Recurrent) call, int64_t first_block) {
  const DeltaArguments& args = call.args;
  const auto block = static_cast<uint32_t>(first_block + simt::block_index().x);
  const uint32_t blocks_per_head = divide_up(args.v_size, S::kBlockColumns);
  const int block_column = static_cast<int>(block % blocks_per_head) * S::kBlockColumns;
  const int warp_column = block_column + own_part() * 4 * S::kColumnLanes;
  // Neighbouring lanes take neighbouring blocks in memory.
  const int lane = own_lane();
  Tile<S> tile{4 * (S::kVFirst ? lane % S::kRowLanes : lane / S::kColumnLanes),
               warp_column + 4 * (S::kVFirst ? lane / S::kRowLanes : lane % S::kColumnLanes)};
  DeltaHead head = name_head(args, block / blocks_per_head);
  // A decode is so short that its launch matters. This lets it overlap with the kernel before. If the
  // next one could start before the wait, a queue of them would fill the GPU unevenly.
  simt::wait_for_previous_kernel();
  simt::let_next_kernel_start();
  read_tables(args, head);
  if (head.slot < 0) return;
  if (!head.is_new) load_state(args, head, tile);
  Fetched<S> next = head.length > 0 ? fetch<S>(call, head, 0, block_column) : Fetched<S>{};
  if (S::kWide) prefetch_state<S>(call, head, block_column);
  // With two tokens in shared memory, one barrier for each is enough.
  auto* tokens = simt::shared_memory<Token<S>>();

  const auto take_tokens = [&](int count) {
    SIMT_KEEP_LOOP
    for (int done = lesser(count, 1); done <= count; ++done) {
      if (done > 0) {
        prepare(args, head, next, tokens[done % 2]);
        if (done < count) next = fetch<S>(call, head, done, block_column);
        simt::sync_block();
        if (warp_column < args.v_size) store_output(args, head, done - 1, tile, step(tokens[done % 2], tile));
      }
      int64_t slot = done == count && args.final_state.data != nullptr ? head.slot : -1;
      if (args.drafts > 0)
        slot = done > 0 ? args.state_indices[int64_t{head.sequence} * args.drafts + done - 1] : -1;
      store_state(args, head, slot, tile);
    }
  };
  // A decode gets its own copy, which needs no registers for the addresses that a loop keeps.
  if (S::kWide && head.length == 1) return take_tokens(1);
  take_tokens(head.length);
}

template <class Void>
bool is_aligned_for_runs(const States<Void>& states) {
  return reinterpret_cast<std::uintptr_t>(states.data) % sizeof(Four) == 0 && states.slot_stride % 4 == 0;
}

template <class S>
Status launch_in_shape(const DeltaArguments& args) {
  Recurrent call{args, {args.q, args.k, args.g, args.v}};
  if (!args.channel_gate) call.parts[kGate].column_stride = 0;
  const int64_t blocks = int64_t{args.sequences} * args.v_heads * divide_up(args.v_size, S::kBlockColumns);
  return launch_blocks(recurrent_kernel<S>,
                       {blocks, kParts * kWarpSize, 2 * sizeof(Token<S>), /*start_early=*/true}, args.stream,
                       call);
}

template <bool kVFirst, int kKeySize>
Status launch_in_order(const DeltaArguments& args) {
  const bool is_wide = args.state_dtype == Dtype::fp32 && (kVFirst ? args.k_size : args.v_size) % 4 == 0 &&
                       is_aligned_for_runs(args.initial_state) && is_aligned_for_runs(args.final_state);
  // So few heads cannot fill the GPU, and the time is that of one warp.
  if constexpr (!kVFirst && kKeySize == 128) {
    if (is_wide && int64_t{args.sequences} * args.v_heads <= 32)
      return launch_in_shape<Shape<kVFirst, true, kKeySize, 16>>(args);
  }
  return is_wide ? launch_in_shape<Shape<kVFirst, true, kKeySize>>(args)
                 : launch_in_shape<Shape<kVFirst, false, kKeySize>>(args);
}

template <int kKeySize>
Status launch_recurrent(const DeltaArguments& args) {
  return args.v_first ? launch_in_order<true, kKeySize>(args) : launch_in_order<false, kKeySize>(args);
}

}  // namespace
}  // namespace detail

Status delta_recurrent(const DeltaArguments& arguments) {
  using namespace detail;
  if (Status status = check(arguments, 256); !status.ok()) return status;
  if (arguments.k_size <= 32) return launch_recurrent<32>(arguments);
  return arguments.k_size <= 128 ? launch_recurrent<128>(arguments) : launch_recurrent<256>(arguments);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
