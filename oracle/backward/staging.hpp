// Lays a Head out in one stretch of memory, which has its inputs first, then its results, and then scratch.
#pragma once

#include "oracle/backward/gradients.hpp"
#include "oracle/backward/head.hpp"

namespace attnfuzz::oracle::backward {

class StagedHead {
 public:
  /// Each block gets about `block_scores` scores, but at most `most_rows` rows.
  void load(const Problem& problem, std::int64_t request, int kv_head, Sums sums, std::int64_t block_scores,
            std::int64_t most_rows);

  /// The head in the host's memory. It has no scratch.
  const Head& head() const { return head_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  /// The same head with its inputs and results at `base`, and its scratch at `scratch`.
  Head placed_at(std::byte* base, std::byte* scratch) const;

  std::byte* data() { return memory_.data(); }
  std::size_t input_bytes() const { return input_bytes_; }
  std::size_t bytes() const { return memory_.size(); }
  std::size_t scratch_bytes() const { return scratch_bytes_; }

 private:
  struct Sizes {
    std::size_t inputs;
    std::size_t with_results;
    std::size_t scratch;
  };
  Sizes place(Head& head, std::byte* base, std::byte* scratch) const;
  void load_rows(const Problem& problem, std::int64_t request, int kv_head);
  void load_keys(const RequestInputs& inputs, int kv_head);

  Head head_;
  bool has_bias_ = false;
  bool with_dbias_ = false;
  std::int64_t block_rows_ = 0;
  std::vector<Block> blocks_;
  std::vector<std::byte> memory_;
  std::size_t input_bytes_ = 0;
  std::size_t scratch_bytes_ = 0;
};

/// Runs all the blocks on the GPU, and copies the results back. Throws an Error if that fails.
void run_on_gpu(StagedHead& staged);

}  // namespace attnfuzz::oracle::backward
