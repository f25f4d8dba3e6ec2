// Thread indices and warp reductions. `On` supplies the primitives; see OnCuda in cuda_machine.cu.
#pragma once

#include "oracle/attention/gpu/round.hpp"

#ifdef __CUDACC__
#define ORACLE_DEVICE __device__ __forceinline__
#define ORACLE_UNROLL _Pragma("unroll")
#define ORACLE_NO_UNROLL _Pragma("unroll 1")
#else
#define ORACLE_DEVICE inline
#define ORACLE_UNROLL
#define ORACLE_NO_UNROLL
#endif

namespace attnfuzz::oracle::gpu {

template <class On>
struct Threads {
  static ORACLE_DEVICE int lane() { return On::thread() % kLanes; }
  static ORACLE_DEVICE int warp() { return On::thread() / kLanes; }

  /// Reduces the values of each group of `lanes` adjacent lanes, and returns the result to all of them.
  template <class T, class Combine>
  static ORACLE_DEVICE T across(int lanes, T value, const Combine& combine) {
    for (int mask = 1; mask < lanes; mask *= 2) value = combine(value, On::shuffle_xor(value, mask));
    return value;
  }

  /// Copies a block's kTileRows records with all threads, word by word, so that the accesses coalesce.
  template <class T>
  static ORACLE_DEVICE void copy_rows(T* target, const T* source) {
    using Word [[gnu::may_alias]] = std::uint64_t;
    static_assert(alignof(T) == sizeof(Word));
    constexpr int kWords = kTileRows * sizeof(T) / sizeof(Word);
    ORACLE_UNROLL
    for (int first = 0; first < kWords; first += kThreads) {
      const int word = first + On::thread();
      if (word < kWords) reinterpret_cast<Word*>(target)[word] = reinterpret_cast<const Word*>(source)[word];
    }
  }

  static ORACLE_DEVICE bool in_all_lanes(bool holds) {
    return across(kLanes, holds ? 1 : 0, [](int a, int b) { return std::min(a, b); }) != 0;
  }
};

/// Loads every `step`-th column from `first` on. Columns past `size` repeat the last one, which avoids
/// branches between the loads and lets their latencies overlap.
template <int kCount>
ORACLE_DEVICE void load_columns(const TensorView& tensor, std::int64_t token, int head, int first, int step,
                                int size, float (&elements)[kCount]) {
  const auto load_as = [&](Dtype dtype) {
    ORACLE_UNROLL
    for (int n = 0; n < kCount; ++n)
      elements[n] = load(dtype, tensor.address(token, head, std::min(first + n * step, size - 1)));
  };
  switch (tensor.dtype) {
    case Dtype::fp16: return load_as(Dtype::fp16);
    case Dtype::bf16: return load_as(Dtype::bf16);
    case Dtype::fp32: return load_as(Dtype::fp32);
    case Dtype::e4m3: return load_as(Dtype::e4m3);
    case Dtype::e5m2: return load_as(Dtype::e5m2);
  }
}

/// The index of a block's first key among the round's widened keys.
ORACLE_DEVICE std::int64_t first_widened(const Round& round, const RowBlock& block) {
  const KeySet& set = round.key_sets[block.key_set];
  return (set.first_panel + block.panels.begin - set.panels.begin) * kTileColumns;
}

}  // namespace attnfuzz::oracle::gpu
