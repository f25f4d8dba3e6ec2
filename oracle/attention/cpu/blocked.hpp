#pragma once

#include <span>
#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/cpu/row_softmax.hpp"

namespace attnfuzz::oracle {

/// Runs the CPU oracle on a block of rows. It holds two doubles per row and key, so keep one per thread.
class BlockSolver {
 public:
  /// The rows must be of one request, and `cache` must hold their keys. The answers last until the next call.
  std::span<const RowAnswer> solve(const Semantics& semantics, const RequestInputs& request,
                                   const KeyCache& cache, std::span<const RowId> rows);
  /// Does the same, but with a rule for each row in place of the one that `semantics` implies.
  std::span<const RowAnswer> solve(const Semantics& semantics, const RequestInputs& request,
                                   const KeyCache& cache, std::span<const RowId> rows,
                                   std::span<const RowRule> rules);

 private:
  class Buffers {
   public:
    MatrixPair shape(std::int64_t rows, std::int64_t columns);

   private:
    std::vector<double> numbers_;
  };

  MatrixPair load_queries(const Heads& heads, const RequestInputs& request, std::span<const RowId> rows);

  Buffers queries_;
  Buffers weights_;
  Buffers outputs_;
  std::vector<float> one_query_;
  RowSoftmax softmax_;
  std::vector<RowRule> rules_;
  std::vector<Magnitudes> q_magnitudes_;
  std::vector<WeighedRow> weighed_;
  std::vector<Element> elements_;
  std::vector<RowAnswer> answers_;
};

}  // namespace attnfuzz::oracle
