// One request's work for one KV head, as plain data that the host or a GPU can compute on.
//
// A "row" here is one query row in one of the query heads that share the KV head. Row r is query row
// r / group in head r % group.
#pragma once

#include "oracle/attention/bound/magnitudes.hpp"
#include "oracle/attention/bound/row_bound.hpp"
#include "oracle/attention/cpu/product.hpp"
#include "oracle/attention/geometry.hpp"

namespace attnfuzz::oracle::backward {

/// What the stages add up in dQ, dK and dV.
enum class Sums {
  worst_case,   ///< The exact terms, and the errors e of their coefficients times the operand's magnitudes.
  statistical,  ///< e² takes the place of e. In dQ, the values are what an error of 1 in δ would add.
};

struct RowPlan {
  KeyRange keys;
  KeyRange recomputed;  ///< The keys that the backward pass sees. They differ only under a Mistake.
  std::int64_t position = 0;
  double temperature = 1;
  double slope = 0;
  double sink = -kInfinity;
  double dlse = 0;
  Magnitudes q;
  Magnitudes dout;
  double dout_length = 0;  ///< The Euclidean norm.
};

/// What the stages find for a row, besides its matrices.
struct RowResult {
  Softmax softmax;
  KeySums sums;
  bool is_bounded = true;
  double lse_error = 0;  ///< L, the error of the log-sum-exp, which scales all of the row's weights alike.
  double delta_error = 0;
  double dsink = 0;
  double dsink_error = 0;
  double sum_of_dx = 0;  ///< The sum of the largest magnitudes that the row's dX can have.
  double largest_dx = 0;
  double largest_weight = 0;
  double largest_reach = 0;  ///< See KeyTerms::reach.
};

/// The rows that are worked on together, and a range of whole panels that holds all their keys.
struct Block {
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t first_key = 0;
  std::int64_t keys = 0;
};

struct Head {
  Setting setting;
  double scale = 1;
  int v_size = 0;
  int group = 1;
  std::int64_t rows = 0;
  std::int64_t keys = 0;
  std::int64_t summed_rows = 0;  ///< The rows with a nonzero dO or dLSE, which add terms to dK and dV.
  double longest_v = 0;          ///< The largest Euclidean norm among the values.
  Sums sums = Sums::worst_case;
  bool ignores_cap = false;
  bool has_tame_inputs = false;  ///< As in Panels.

  // The inputs. Each vector is padded with zeros to whole panels.
  RowPlan* plans = nullptr;
  Magnitudes* k_magnitudes = nullptr;
  Magnitudes* v_magnitudes = nullptr;
  float* q = nullptr;             ///< [rows, qk_size]
  float* dout = nullptr;          ///< [rows, v_size]
  float* k = nullptr;             ///< [keys, qk_size]
  float* v = nullptr;             ///< [keys, v_size]
  float* k_transposed = nullptr;  ///< [qk_size, keys], in panels
  float* v_transposed = nullptr;  ///< [v_size, keys], in panels
  float* bias = nullptr;          ///< [rows, keys], or null

  // The results, which start as zeros. In each pair, the sizes are errors.
  RowResult* results = nullptr;
  MatrixPair out;
  MatrixPair dq;
  MatrixPair dk;
  MatrixPair dv;
  MatrixPair dbias;  ///< [rows, keys], or null

  // Scratch for one block, with a line for each row. The last two have a line for each key instead.
  MatrixPair wide_q;     ///< Q and its magnitudes
  MatrixPair wide_dout;  ///< dO and its magnitudes
  MatrixPair scores;     ///< First q·k and the sum of its magnitudes, and then the scores and their errors
  MatrixPair slopes;     ///< The soft cap's derivative and its error, or null without a cap
  MatrixPair dp;         ///< dO·v and the sum of its magnitudes
  MatrixPair weights;    ///< First the weights and their errors, and then dX and its errors for dQ
  MatrixPair for_dk;     ///< dX and its errors
  MatrixPair for_dv;     ///< The weights and their errors
};

}  // namespace attnfuzz::oracle::backward
