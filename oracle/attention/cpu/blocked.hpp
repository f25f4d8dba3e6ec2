// The fp64 oracle's work on one block of rows.
#pragma once

#include <span>
#include <vector>

#include "oracle/answer.hpp"
#include "oracle/attention/cpu/key_cache.hpp"
#include "oracle/attention/cpu/row_softmax.hpp"

namespace attnfuzz::oracle {

/// Holds scratch memory of two numbers per row and key, so keep one per thread.
class BlockSolver {
 public:
  /// Answers rows of one request against `cache`, which must hold every key that they see. The answers last
  /// until the next call.
  std::span<const RowAnswer> solve(const Semantics& semantics, const RequestInputs& request,
                                   const KeyCache& cache, std::span<const RowId> rows);
  /// The same under `rules`, one per row.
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
