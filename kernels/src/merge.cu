// The kernel that merges partial results: either the decode kernel's splits or a caller's two parts.
//
// Each block merges one row. The parts are interleaved over its warps, and the columns spread over the lanes.
#include "refusals.hpp"
#include "splits.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END {
namespace detail {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kLaneColumns = 4;
constexpr int kWarpColumns = kLaneColumns * kWarpSize;
/// This many parts are loaded before any is used, since with few rows little else hides the latency.
constexpr int kPartsAtOnce = 8;

struct RowIndex {
  int64_t flat;
  int token;
  int head;
};

struct SplitParts {
  /// The decode kernel lets the merge start early, which hides the latency of its launch.
  static constexpr bool kFollowDecode = true;

  Partials partials;
  int count;
  int v_size;
  const std::int32_t* cu_seqlens_q;
  int batch;

  SIMT_DEVICE bool has(RowIndex row) const {
    return row.token >= cu_seqlens_q[0] && row.token < cu_seqlens_q[batch];
  }
  SIMT_DEVICE Mass mass(RowIndex row, int part) const { return partials.masses[row.flat * count + part]; }
  SIMT_DEVICE float value(RowIndex row, int part, int column) const {
    return partials.values[(row.flat * count + part) * v_size + column];
  }
};

struct CallersParts {
  static constexpr bool kFollowDecode = false;

  Partial a;
  Partial b;
  Dtype dtype;
  int count = 2;

  SIMT_DEVICE static bool has(RowIndex) { return true; }
  SIMT_DEVICE Mass mass(RowIndex row, int part) const {
    const float lse = element_of((part == 0 ? a : b).lse, row.token, row.head);
    // FlashAttention-2 marks an empty row with +inf.
    return fabsf(lse) == kInfinity ? Mass{-kInfinity, 0} : Mass{lse, 1};
  }
  SIMT_DEVICE float value(RowIndex row, int part, int column) const {
    const Input& out = (part == 0 ? a : b).out;
    return load(dtype, out.data, offset_of(out, row.token, row.head) + column * out.column_stride);
  }
};

template <class Parts>
struct Merge {
  Parts parts;
  Dtype dtype;
  int heads;
  int v_size;
  const float* sinks;
  Output out;
  Lse<float> lse;
};

/// One lane's columns of the result over some parts, not yet normalised.
struct Sums {
  Mass mass = {-kInfinity, 0};
  float values[kLaneColumns] = {};
};

/// Merges `part(i)` for every `step`-th i in [first, end). An empty part changes no bit of the result.
template <class Part>
SIMT_DEVICE Sums add_up(int first, int end, int step, Part part) {
  Sums total;
  for (; first < end; first += kPartsAtOnce * step) {
    Sums terms[kPartsAtOnce + 1] = {total};
    total = {};
    SIMT_UNROLL
    for (int j = 0; j < kPartsAtOnce; ++j) {
      if (first + j * step < end) terms[j + 1] = part(first + j * step);
    }
    SIMT_UNROLL
    for (const Sums& term : terms) total.mass.top = simt::larger(total.mass.top, term.mass.top);
    SIMT_UNROLL
    for (const Sums& term : terms) {
      if (term.mass.empty()) continue;
      const float weight = expf(term.mass.top - total.mass.top);
      total.mass.sum += weight * term.mass.sum;
      SIMT_UNROLL
      for (int i = 0; i < kLaneColumns; ++i) total.values[i] += weight * term.values[i];
    }
  }
  return total;
}

template <class Parts>
SIMT_DEVICE Sums load_part(const Merge<Parts>& merge, RowIndex row, int part, int first_column) {
  Sums sums{merge.parts.mass(row, part)};
  SIMT_UNROLL
  for (int i = 0; i < kLaneColumns; ++i) {
    const int column = first_column + i;
    if (!sums.mass.empty() && column < merge.v_size) sums.values[i] = merge.parts.value(row, part, column);
  }
  return sums;
}

/// Merges the sums of all warps through shared memory. Only the first warp receives the total.
SIMT_DEVICE Sums join_warps(Sums sums, int thread, int warps) {
  if (warps == 1) return sums;
  Sums* shared = simt::shared_memory<Sums>();
  shared[thread] = sums;
  simt::sync_block();
  if (thread < kWarpSize)
    sums = add_up(0, warps, 1, [&](int warp) { return shared[warp * kWarpSize + thread]; });
  simt::sync_block();
  return sums;
}

template <class Parts>
SIMT_KERNEL(kMaxWarps* kWarpSize, 1)
void merge_kernel(SIMT_CONSTANT(Merge<Parts>) merge, int64_t first_block) {
  const int64_t block = first_block + simt::block_index().x;
  const RowIndex row{block, static_cast<int>(block / merge.heads), static_cast<int>(block % merge.heads)};
  const bool wanted = merge.parts.has(row);
  simt::wait_for_previous_kernel();
  if (!wanted) return;
  const int thread = simt::thread_index();
  const int lane = thread % kWarpSize;
  const int warps = simt::block_size() / kWarpSize;

  for (int base = 0; base < merge.v_size; base += kWarpColumns) {
    const int first_column = base + lane * kLaneColumns;
    const int parts = first_column < merge.v_size ? merge.parts.count : 0;
    const auto part = [&](int index) { return load_part(merge, row, index, first_column); };
    const Sums sums = join_warps(add_up(thread / kWarpSize, parts, warps, part), thread, warps);
    if (thread >= kWarpSize) continue;
    const Normalizer normalizer = normalize(sums.mass, sink_of(merge.sinks, row.head));
    SIMT_UNROLL
    for (int i = 0; i < kLaneColumns; ++i) {
      const int column = first_column + i;
      const int64_t offset = offset_of(merge.out, row.token, row.head) + column * merge.out.column_stride;
      if (column < merge.v_size)
        store(merge.dtype, merge.out.data, offset, sums.values[i] * normalizer.factor);
    }
    if (base + lane == 0 && merge.lse.data != nullptr)
      element_of(merge.lse, row.token, row.head) = normalizer.lse;
  }
}

template <class Parts>
Status launch_merge(const Merge<Parts>& merge, int tokens, int warps, void* stream) {
  const int threads = warps * kWarpSize;
  return launch_blocks(merge_kernel<Parts>,
                       {int64_t{tokens} * merge.heads, threads, threads * sizeof(Sums), Parts::kFollowDecode},
                       stream, merge);
}

}  // namespace

Status merge_splits(const Arguments& args, const Splits& splits, const Partials& partials) {
  const SplitParts parts{partials, splits.count, args.v_size, args.cu_seqlens_q, args.batch};
  // The number of warps sets the order of the sums.
  const int warps = args.batch_invariant ? 1 : lesser(divide_up(splits.count, kPartsAtOnce), kMaxWarps);
  return launch_merge<SplitParts>(
      {parts, args.dtype, args.q_heads, args.v_size, args.sinks, args.out, args.lse}, args.total_q, warps,
      args.stream);
}

}  // namespace detail

Status merge(const MergeArguments& arguments) {
  using namespace detail;
  if (Status status = check(arguments); !status.ok()) return status;
  const CallersParts parts{arguments.a, arguments.b, arguments.partial_dtype};
  return launch_merge<CallersParts>(
      {parts, arguments.dtype, arguments.heads, arguments.v_size, nullptr, arguments.out, arguments.lse},
      arguments.tokens, 1, arguments.stream);
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END
