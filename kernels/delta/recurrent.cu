// The recurrent kernel of the delta rule.
//
// The columns of a state never mix, so a warp keeps a few of them in registers for all of a sequence's
// tokens. A lane holds blocks of 4 x 4 elements, so its accesses to memory are 16 bytes wide in both orders
// of the state's axes.
#include "head.hpp"
#ifndef EARLY
#define EARLY true
#define V_LANES 16
#define K_LANES 8
#endif

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

/// How a warp divides its part of a state whose keys have up to kKeySize elements.
template <bool kIsVFirst, int kKeySize>
struct Shape {
  static constexpr bool kVFirst = kIsVFirst;
  /// So many lanes share each four columns. More make a warp quicker, but [K, V] needs wide rows to load
  /// well.
  static constexpr int kRowLanes = lesser(kVFirst ? V_LANES : K_LANES, kKeySize / 4);
  static constexpr int kColumnLanes = kWarpSize / kRowLanes;
  static constexpr int kColumns = 4 * kColumnLanes;
  static constexpr int kBandRows = 4 * kRowLanes;  ///< A lane has one block in each band of this many rows.
  static constexpr int kBands = kKeySize / kBandRows;
  static constexpr int kPieces = kKeySize / kWarpSize;  ///< A lane loads so many elements of a Q or a K.
};

struct alignas(16) Four {
  float at[4];
};

struct Recurrent {
  DeltaArguments args;
  bool is_wide;  ///< The states are fp32, and each block's rows are whole and aligned.
};

/// A lane's part of a state.
template <class S>
struct Tile {
  int first_row;  ///< In the first band.
  int first_column;
  float at[S::kBands][4][4];  ///< By band, row and column.
};

/// The part of a token that a lane loads. The conversions come later, so that the loads need not be waited
/// for.
template <class S>
struct Fetched {
  uint32_t q[S::kPieces];
  uint32_t k[S::kPieces];
  uint32_t g[S::kPieces];
  uint32_t v[4];
  uint32_t beta;
};

/// Through this, each lane gets the rows that others have loaded.
template <class S>
struct Vectors {
  Four q[S::kBands * S::kRowLanes];
  Four k[S::kBands * S::kRowLanes];
  Four decay[S::kBands * S::kRowLanes];
};

/// The sums over K that a token needs.
struct Sums {
  float retrieved[4];
  float read[4];  ///< From the state before the token's write.
  float qq;
  float kk;
  float qk;
};

SIMT_DEVICE uint32_t load_bits(Dtype dtype, const Input& tensor, int64_t row, int column,
                               bool is_there = true) {
  const int64_t offset = row + column * tensor.column_stride;
  if (!is_there) return 0;
  return dtype == Dtype::fp32 ? static_cast<const uint32_t*>(tensor.data)[offset]
                              : static_cast<const std::uint16_t*>(tensor.data)[offset];
}

SIMT_DEVICE float from_bits(Dtype dtype, uint32_t bits) {
  if (dtype == Dtype::fp16) return simt::to_float(simt::Half{static_cast<std::uint16_t>(bits)});
  const uint32_t wide = dtype == Dtype::bf16 ? bits << 16U : bits;
  float value;
  memcpy(&value, &wide, sizeof value);
  return value;
}

template <class S>
SIMT_DEVICE Fetched<S> fetch(const DeltaArguments& args, const DeltaHead& head, int token, int first_column) {
  const int64_t q = row_of(args, args.q, head, token, head.qk_head);
  const int64_t k = row_of(args, args.k, head, token, head.qk_head);
  const int64_t g = row_of(args, args.g, head, token, head.head);
  const int64_t v = row_of(args, args.v, head, token, head.head);
  Fetched<S> fetched;
  SIMT_UNROLL
  for (int piece = 0; piece < S::kPieces; ++piece) {
    const int row = piece * kWarpSize + simt::thread_index();
    const bool is_there = row < args.k_size;
    fetched.q[piece] = load_bits(args.dtype, args.q, q, row, is_there);
    fetched.k[piece] = load_bits(args.dtype, args.k, k, row, is_there);
    fetched.g[piece] = load_bits(args.gate_dtype, args.g, g, args.channel_gate ? row : 0, is_there);
  }
  SIMT_UNROLL
  for (int j = 0; j < 4; ++j)
    fetched.v[j] = load_bits(args.dtype, args.v, v, first_column + j, first_column + j < args.v_size);
  fetched.beta = load_bits(args.beta_dtype, args.beta, row_of(args, args.beta, head, token, head.head), 0);
  return fetched;
}

template <class S>
SIMT_DEVICE void share(const DeltaArguments& args, const DeltaHead& head, const Fetched<S>& token,
                       Vectors<S>& shared) {
  const int lane = simt::thread_index();
  simt::sync_warp();
  SIMT_UNROLL
  for (int piece = 0; piece < S::kPieces; ++piece) {
    const int channel = lesser(piece * kWarpSize + lane, args.k_size - 1);
    const float gate = activated_gate(args, from_bits(args.gate_dtype, token.g[piece]), head.head, channel);
    shared.q[8 * piece + lane / 4].at[lane % 4] = from_bits(args.dtype, token.q[piece]);
    shared.k[8 * piece + lane / 4].at[lane % 4] = from_bits(args.dtype, token.k[piece]);
    shared.decay[8 * piece + lane / 4].at[lane % 4] = simt::fast_exp2(gate);
  }
  simt::sync_warp();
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
SIMT_DEVICE void load_state(const Recurrent& call, const DeltaHead& head, Tile<S>& tile) {
  const DeltaArguments& args = call.args;
  const void* data = args.initial_state.data;
  const int64_t start = state_of(args, args.initial_state, head.slot, head.head);
  if (call.is_wide) {
    return for_each_run(args, tile, [&](int offset, int count, auto element) {
      const Four run =
          count > 0 ? simt::load_vector<Four>(static_cast<const float*>(data) + start + offset) : Four{};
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
SIMT_DEVICE void store_state(const Recurrent& call, const DeltaHead& head, int64_t slot, Tile<S>& tile) {
  const DeltaArguments& args = call.args;
  void* data = args.final_state.data;
  const int64_t start = state_of(args, args.final_state, slot, head.head);
  if (call.is_wide) {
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

/// Decays the lane's part of the state, and returns the sums over all rows of its columns.
template <class S>
SIMT_DEVICE Sums decay_and_sum(const Vectors<S>& shared, Tile<S>& tile) {
  Sums sums{};
  SIMT_UNROLL
  for (int band = 0; band < S::kBands; ++band) {
    const Four q = shared.q[band * S::kRowLanes + tile.first_row / 4];
    const Four k = shared.k[band * S::kRowLanes + tile.first_row / 4];
    const Four decay = shared.decay[band * S::kRowLanes + tile.first_row / 4];
    SIMT_UNROLL
    for (int i = 0; i < 4; ++i) {
      sums.qq += q.at[i] * q.at[i];
      sums.kk += k.at[i] * k.at[i];
      sums.qk += q.at[i] * k.at[i];
      SIMT_UNROLL
      for (int j = 0; j < 4; ++j) {
        const float decayed = tile.at[band][i][j] *= decay.at[i];
        sums.retrieved[j] += k.at[i] * decayed;
        sums.read[j] += q.at[i] * decayed;
      }
    }
  }
  SIMT_UNROLL
  for (int distance = 1; distance < S::kRowLanes; distance *= 2) {
    const Sums other = simt::shuffle_xor(sums, S::kVFirst ? distance : S::kColumnLanes * distance);
    sums.qq += other.qq;
    sums.kk += other.kk;
    sums.qk += other.qk;
    SIMT_UNROLL
    for (int j = 0; j < 4; ++j) {
      sums.retrieved[j] += other.retrieved[j];
      sums.read[j] += other.read[j];
    }
  }
  return sums;
}

/// Writes the token's value under its key, and stores its output.
template <class S>
SIMT_DEVICE void write_and_read(const DeltaArguments& args, const Fetched<S>& token, const Sums& sums,
                                const Vectors<S>& shared, int64_t out_row, Tile<S>& tile) {
  const float of_k = norm_factor(args, sums.kk);
  const float of_q = norm_factor(args, sums.qq) * args.scale;
  const float beta = activated_beta(args, from_bits(args.beta_dtype, token.beta));
  SIMT_UNROLL
  for (int j = 0; j < 4; ++j) {
    // This includes K's normalising factor, since the shared keys lack it.
    const float write = beta * (from_bits(args.dtype, token.v[j]) - of_k * sums.retrieved[j]) * of_k;
    const int column = tile.first_column + j;
    if (tile.first_row == 4 * j && column < args.v_size)
      store(args.dtype, args.out.data, out_row + column * args.out.column_stride,
            of_q * (sums.read[j] + sums.qk * write));
    SIMT_UNROLL
    for (int row = 0; row < 4 * S::kBands; ++row)
      tile.at[row / 4][row % 4][j] +=
          shared.k[row / 4 * S::kRowLanes + tile.first_row / 4].at[row % 4] * write;
  }
}

template <class S>
SIMT_KERNEL(kWarpSize, 1)
void recurrent_kernel(SIMT_CONSTANT(Recurrent) call, int64_t first_block) {
  const DeltaArguments& args = call.args;
  const auto block = static_cast<uint32_t>(first_block + simt::block_index().x);
  const uint32_t warps_per_head = divide_up(args.v_size, S::kColumns);
  // Neighbouring lanes take neighbouring blocks in memory.
  const int lane = simt::thread_index();
  Tile<S> tile{4 * (S::kVFirst ? lane % S::kRowLanes : lane / S::kColumnLanes),
               static_cast<int>(block % warps_per_head) * S::kColumns +
                   4 * (S::kVFirst ? lane / S::kRowLanes : lane % S::kColumnLanes)};
  // A decode is so short that its launch matters. This lets it overlap with the end of the kernel before.
  simt::let_next_kernel_start();
  simt::wait_for_previous_kernel();
  const DeltaHead head = find_head(args, block / warps_per_head);
  if (head.slot < 0) return;
  if (!head.is_new) load_state(call, head, tile);
  Fetched<S> next = head.length > 0 ? fetch<S>(args, head, 0, tile.first_column) : Fetched<S>{};
  auto& shared = *simt::shared_memory<Vectors<S>>();

  SIMT_KEEP_LOOP
  for (int done = lesser(head.length, 1); done <= head.length; ++done) {
    if (done > 0) {
      const Fetched<S> token = next;
      if (done < head.length) next = fetch<S>(args, head, done, tile.first_column);
      share(args, head, token, shared);
      const Sums sums = decay_and_sum(shared, tile);
      write_and_read(args, token, sums, shared, row_of(args, args.out, head, done - 1, head.head), tile);
    }
    int64_t slot = done == head.length && args.final_state.data != nullptr ? head.slot : -1;
    if (args.drafts > 0)
      slot = done > 0 ? args.state_indices[int64_t{head.sequence} * args.drafts + done - 1] : -1;
    if (slot >= 0) store_state(call, head, slot, tile);
  }
}

template <class Void>
bool is_aligned_for_runs(const States<Void>& states) {
  return reinterpret_cast<std::uintptr_t>(states.data) % sizeof(Four) == 0 && states.slot_stride % 4 == 0;
}

template <class S>
Status launch_in_shape(const DeltaArguments& args) {
  const bool is_wide = args.state_dtype == Dtype::fp32 && (S::kVFirst ? args.k_size : args.v_size) % 4 == 0 &&
                       is_aligned_for_runs(args.initial_state) && is_aligned_for_runs(args.final_state);
  const int64_t warps = int64_t{args.sequences} * args.v_heads * divide_up(args.v_size, S::kColumns);
  return launch_blocks(recurrent_kernel<S>, {warps, kWarpSize, sizeof(Vectors<S>), /*start_early=*/EARLY},
                       args.stream, Recurrent{args, is_wide});
}

template <int kKeySize>
Status launch_recurrent(const DeltaArguments& args) {
  return args.v_first ? launch_in_shape<Shape<true, kKeySize>>(args)
                      : launch_in_shape<Shape<false, kKeySize>>(args);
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
