// One warp prepares the operands of one chunk of 16 tokens. None of them depends on the state.
//
// The letters are those of docs/internals/delta-bound.md. Gates are in base 2. As in an operand of mma, a
// lane has the tokens lane / 4 and lane / 4 + 8. Of each 16 channels it has the four from 4 * (lane % 4) on.
#pragma once

#include "head.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

constexpr int kChunk = 16;
constexpr int kChunkWarps = 4;
constexpr int kBlockColumns = 16 * kChunkWarps;

/// Each row has 16 spare bytes, so that the eight rows of an ldmatrix lie in different banks.
template <class Element, int kSteps>
struct alignas(16) Operands {
  Element q_in[kChunk][16 * kSteps + 8];
  Element k_in[kChunk][16 * kSteps + 8];
  Element k_out[kChunk][16 * kSteps + 8];
  Element beta_v[kChunk][kBlockColumns + 8];
  Element t[kChunk][kChunk + 8];
  Element m[kChunk][kChunk + 8];
  float a[kChunk][kChunk];
  float end_decay[16 * kSteps];
};

template <class Element>
struct alignas(8) FourOf {
  Element at[4];
};

/// A lane's numbers among 16 tokens and 16 channels.
struct Fragment {
  float at[2][4];
};

/// What a lane knows of each of its two tokens.
struct ChunkToken {
  bool is_there;
  int64_t q;
  int64_t k;
  int64_t g;
  float of_q;  ///< The normalising factors.
  float of_k;
  float beta;
};

/// The products of a chunk's decayed rows, as accumulators of mma: Q * K^T, and then K * K^T.
using Grams = float[2][2][4];

template <class Element>
SIMT_DEVICE void load_four(const Input& tensor, int64_t offset, bool is_there, float (&values)[4]) {
  const auto four =
      is_there ? simt::load_vector<FourOf<Element>>(static_cast<const Element*>(tensor.data) + offset)
               : FourOf<Element>{};
  SIMT_UNROLL
  for (int n = 0; n < 4; ++n) values[n] = simt::to_float(four.at[n]);
}

template <class Element, class Value>
SIMT_DEVICE void store_four(Element* target, Value value) {
  struct alignas(8) Words {
    uint32_t at[2];
  };
  simt::store_vector(
      target, Words{{simt::pack<Element>(value(0), value(1)), simt::pack<Element>(value(2), value(3))}});
}

template <class Element, int kSteps>
SIMT_DEVICE ChunkToken find_token(const DeltaArguments& args, const DeltaHead& head, int token, int lane) {
  ChunkToken found{token < head.length, row_of(args, args.q, head, token, head.qk_head),
                   row_of(args, args.k, head, token, head.qk_head),
                   row_of(args, args.g, head, token, head.head)};
  if (found.is_there)
    found.beta = activated_beta(
        args, load(args.beta_dtype, args.beta.data, row_of(args, args.beta, head, token, head.head)));
  struct {
    float q, k;
  } squares{};
  SIMT_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const int channel = 16 * step + 4 * (lane % 4);
    float q[4];
    float k[4];
    load_four<Element>(args.q, found.q + channel, found.is_there && channel < args.k_size, q);
    load_four<Element>(args.k, found.k + channel, found.is_there && channel < args.k_size, k);
    SIMT_UNROLL
    for (int n = 0; n < 4; ++n) squares = {squares.q + q[n] * q[n], squares.k + k[n] * k[n]};
  }
  SIMT_UNROLL
  for (int distance = 1; distance < 4; distance *= 2) {
    const auto other = simt::shuffle_xor(squares, distance);
    squares = {squares.q + other.q, squares.k + other.k};
  }
  found.of_q = norm_factor(args, squares.q);
  found.of_k = norm_factor(args, squares.k);
  return found;
}

/// Returns each channel's gates, summed from the chunk's start. Tokens past the end add nothing, so the last
/// row has the sum of the whole chunk.
SIMT_DEVICE Fragment summed_gates(const DeltaArguments& args, const DeltaHead& head,
                                  const ChunkToken (&tokens)[2], int channel, int lane) {
  Fragment sums{};
  SIMT_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int own = args.channel_gate ? channel + i % 4 : 0;
    if (!tokens[i / 4].is_there) continue;
    const float g = load(args.gate_dtype, args.g.data, tokens[i / 4].g + own * args.g.column_stride);
    sums.at[i / 4][i % 4] = activated_gate(args, g, head.head, own);
  }
  SIMT_UNROLL
  for (int distance = 4; distance < kWarpSize; distance *= 2) {
    const Fragment earlier = simt::shuffle(sums, greater(lane - distance, 0));
    SIMT_UNROLL
    for (int i = 0; i < 8; ++i) sums.at[i / 4][i % 4] += lane >= distance ? earlier.at[i / 4][i % 4] : 0;
  }
  const Fragment of_eighth = simt::shuffle(sums, 28 + lane % 4);
  SIMT_UNROLL
  for (int n = 0; n < 4; ++n) sums.at[1][n] += of_eighth.at[0][n];
  return sums;
}

/// The decay between two tokens is a product of two factors, one for each. With exp(G_i) and exp(-G_j), the
/// second could overflow. So the pairs are sorted by the highest bit in which i and j differ, and each pair's
/// decay is split at the token between them where that bit changes. Then neither factor is above 1. Level 0
/// is the diagonal.
struct Levels {
  /// Returns each element's factor at a level, given the sums of the gates.
  static SIMT_DEVICE Fragment factors(const Fragment& sums, int level, int lane) {
    if (level == 0) return {{{1, 1, 1, 1}, {1, 1, 1, 1}}};
    const int bit = 1 << (level - 1);
    const int middle = (lane / 4 & ~(2 * bit - 1)) + bit - 1;
    const Fragment at_middle = simt::shuffle(sums, 4 * middle + lane % 4);
    Fragment found;
    SIMT_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float difference = sums.at[i / 4][i % 4] - at_middle.at[bit == 8 ? 0 : i / 4][i % 4];
      found.at[i / 4][i % 4] =
          simt::fast_exp2(((lane / 4 + i / 4 * 8) & bit) != 0 ? difference : -difference);
    }
    return found;
  }

  static SIMT_DEVICE bool has(int level, int i, int j) {
    return level == 0 ? i == j : i > j && (i ^ j) >> (level - 1) == 1;
  }

  static constexpr int kCount = 5;
};

/// Adds 16 channels' part of the products at one level.
template <class Element>
SIMT_DEVICE void add_level(const Fragment& q, const Fragment& k, const Fragment& factors, int level, int lane,
                           Grams& grams) {
  uint32_t rows[2][4];
  SIMT_UNROLL
  for (int word = 0; word < 4; ++word) {
    const int half = word % 2;
    const int n = word / 2 * 2;
    const float* factor = &factors.at[half][n];
    rows[0][word] = simt::pack<Element>(q.at[half][n] * factor[0], q.at[half][n + 1] * factor[1]);
    rows[1][word] = simt::pack<Element>(k.at[half][n] * factor[0], k.at[half][n + 1] * factor[1]);
  }
  const uint32_t keys[1][4] = {{rows[1][0], rows[1][2], rows[1][1], rows[1][3]}};
  Grams products = {};
  simt::mma<Element>(products, rows, keys);
  SIMT_UNROLL
  for (int e = 0; e < 8; ++e) {
    if (!Levels::has(level, lane / 4 + e % 4 / 2 * 8, e / 4 * 8 + lane % 4 * 2 + e % 2)) continue;
    grams[0][e / 4][e % 4] += products[0][e / 4][e % 4];
    grams[1][e / 4][e % 4] += products[1][e / 4][e % 4];
  }
}

/// Prepares 16 channels.
template <class Element, int kSteps>
SIMT_DEVICE void prepare_channels(const DeltaArguments& args, const DeltaHead& head,
                                  const ChunkToken (&tokens)[2], int channel, int lane, Grams& grams,
                                  Operands<Element, kSteps>& shared) {
  const Fragment sums = summed_gates(args, head, tokens, channel, lane);
  const Fragment at_end = simt::shuffle(sums, 28 + lane % 4);
  Fragment q;
  Fragment k;
  SIMT_UNROLL
  for (int half = 0; half < 2; ++half) {
    const ChunkToken& token = tokens[half];
    const int row = lane / 4 + 8 * half;
    load_four<Element>(args.q, token.q + channel, token.is_there, q.at[half]);
    load_four<Element>(args.k, token.k + channel, token.is_there, k.at[half]);
    float decay_in[4];
    SIMT_UNROLL
    for (int n = 0; n < 4; ++n) {
      q.at[half][n] *= token.of_q;
      k.at[half][n] *= token.of_k;
      decay_in[n] = simt::fast_exp2(sums.at[half][n]);
      if (row == kChunk - 1) shared.end_decay[channel + n] = decay_in[n];
    }
    store_four(&shared.q_in[row][channel], [&](int n) { return q.at[half][n] * decay_in[n]; });
    store_four(&shared.k_in[row][channel], [&](int n) { return token.beta * k.at[half][n] * decay_in[n]; });
    store_four(&shared.k_out[row][channel],
               [&](int n) { return k.at[half][n] * simt::fast_exp2(at_end.at[1][n] - sums.at[half][n]); });
  }
  SIMT_UNROLL
  for (int level = 0; level < Levels::kCount; ++level)
    add_level<Element>(q, k, Levels::factors(sums, level, lane), level, lane, grams);
}

/// Each of 16 lanes finds one column of T = (I + A)^-1, by forward substitution.
template <class Element, int kSteps>
SIMT_DEVICE void invert(int lane, Operands<Element, kSteps>& shared) {
  simt::sync_warp();
  if (lane >= kChunk) return;
  float column[kChunk];
  SIMT_UNROLL
  for (int i = 0; i < kChunk; ++i) {
    column[i] = i == lane ? 1 : 0;
    SIMT_UNROLL
    for (int j = 0; j < i; ++j) column[i] -= shared.a[i][j] * column[j];
    shared.t[i][lane] = simt::from_float<Element>(column[i]);
  }
}

/// `first_column` is the block's first column of V.
template <class Element, int kSteps>
SIMT_DEVICE void prepare_chunk(const DeltaArguments& args, const DeltaHead& head, int first_token,
                               int first_column, int lane, Operands<Element, kSteps>& shared) {
  const ChunkToken tokens[2] = {find_token<Element, kSteps>(args, head, first_token + lane / 4, lane),
                                find_token<Element, kSteps>(args, head, first_token + lane / 4 + 8, lane)};
  SIMT_UNROLL
  for (int piece = 0; piece < 2 * kChunkWarps; ++piece) {
    const int row = lane / 4 + piece % 2 * 8;
    const int column = piece / 2 * 16 + 4 * (lane % 4);
    float v[4];
    load_four<Element>(args.v,
                       row_of(args, args.v, head, first_token + row, head.head) + first_column + column,
                       tokens[piece % 2].is_there && first_column + column < args.v_size, v);
    store_four(&shared.beta_v[row][column], [&](int n) { return tokens[piece % 2].beta * v[n]; });
  }
  Grams grams = {};
  SIMT_KEEP_LOOP
  for (int channel = 4 * (lane % 4); channel < args.k_size; channel += 16)
    prepare_channels(args, head, tokens, channel, lane, grams, shared);
  SIMT_UNROLL
  for (int e = 0; e < 8; ++e) {
    const int i = lane / 4 + e % 4 / 2 * 8;
    const int j = e / 4 * 8 + lane % 4 * 2 + e % 2;
    shared.m[i][j] = simt::from_float<Element>(grams[0][e / 4][e % 4]);
    shared.a[i][j] = tokens[e % 4 / 2].beta * grams[1][e / 4][e % 4];
  }
  invert(lane, shared);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
