// A batch laid out in a back end's memory, with NaN wherever a kernel has no business reading.
#pragma once

#include <gtest/gtest.h>

#include "back_end.hpp"
#include "problem/attention/semantics.hpp"
#include "problem/tensor/view.hpp"

namespace attnfuzz::kernels::testing {

struct Lengths {
  int q;
  int kv;
};

struct Scenario {
  std::vector<Lengths> requests = {{5, 70}};
  Heads heads = {4, 2, 64, 64};
  attnfuzz::Dtype dtype = attnfuzz::Dtype::bf16;
  Options options;
  bool alibi = false;  ///< With a slope for each head of each request.
  float qk_mean = 0;   ///< Added to every element of Q and K, to move all scores together.

  int page_size = 0;
  unsigned page_order = 0;  ///< Seeds the permutation of pages.
  int padding = 8;          ///< Elements after each head of Q; K, V and the output have multiples of it.
  int column_stride = 1;
  bool broadcast_k = false;  ///< All heads of K are the first, by a stride of 0.
  int first_page = 0;        ///< The id of the first page in memory.
  int spare_tokens = 0;      ///< Rows of Q and the output past the last request's.
  int spare_keys = 0;        ///< What max_seqlen_k exceeds the longest request by.
  int num_splits = 0;
  bool batch_invariant = false;

  std::optional<kernels::Dtype> kv_fp8;
  std::optional<kernels::Dtype> q_fp8;
  bool descales = false;  ///< Of Q, K and V, by request and KV head.
  int chunk = 0;
  bool tree = false;  ///< A mask that hides a third of the keys, and all from each request's second row.
  int k_column_group = 0;
  bool v_in_k = false;  ///< V is the first columns of K, in the same memory.
};

/// Sets the arguments that are plain numbers of the mask or the scores. The head size must be set already.
void copy_options(const Scenario& scenario, Arguments& arguments);

class Batch {
 public:
  Batch(const BackEnd& back_end, Scenario scenario);

  Arguments arguments;

  /// Changes the lengths in place, as before a graph's replay. Each request keeps its keys, from the first.
  void shorten_keys(const std::vector<int>& kv_lens);

  /// Judges the output and the log-sum-exp by the oracle, and checks that the gaps in them are untouched.
  ::testing::AssertionResult is_right() const;

  /// One request's output and then its log-sum-exp, as bits.
  std::vector<std::uint32_t> bits_of(int request) const;

 private:
  /// [token, head, column] on the host.
  struct Array {
    std::vector<std::byte> bytes;
    TensorView strides;
    std::optional<kernels::Dtype> fp8;  ///< The type on the device, which holds every value exactly.

    TensorView from(std::int64_t token) const;
    void set(std::int64_t token, int head, int column, float value);
    std::vector<std::byte> for_device() const;
    std::size_t device_element() const;
  };

  Array poisoned(std::int64_t tokens, int heads, int columns, int padding) const;
  void fill(Array& array, const std::vector<std::int32_t>& starts, int heads, int columns, int tensor,
            float mean) const;
  Array k_in_groups() const;
  void place_keys();
  void describe_options();
  void describe_descales();
  void describe_tree();
  Array descaled(const Array& array, int columns, std::initializer_list<int> tensors) const;
  std::vector<float> dense_mask(int request) const;
  Array read_out() const;
  Array read_lse() const;

  const BackEnd& back_end_;
  Scenario scenario_;
  std::vector<std::int32_t> q_starts_ = {0};
  std::vector<std::int32_t> k_starts_ = {0};
  std::vector<float> slopes_;
  Array q_, k_, v_, out_;  ///< K and V are packed here, even where the kernel gets them paged.
  Buffer<std::byte> device_q_, device_k_, device_v_, device_out_, device_lse_, workspace_;
  Buffer<std::int32_t> device_q_starts_, device_k_starts_, device_kv_lens_, device_table_;
  Buffer<float> device_slopes_, device_sinks_, device_descales_;
  Buffer<std::uint8_t> device_tree_;
};

}  // namespace attnfuzz::kernels::testing
