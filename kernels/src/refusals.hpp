// Which arguments the kernels refuse. Each function returns a refusal with its reason, or success.
#pragma once

#include "common.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

constexpr int kMaxQkSize = 576;
constexpr int kMaxVSize = 512;

/// The largest heads of a tensor-core kernel.
struct HeadLimits {
  int qk;
  int v;
};
constexpr HeadLimits kPrefillHeads{192, 128};
constexpr HeadLimits kDecodeHeads{kMaxQkSize, kMaxVSize};
constexpr HeadLimits kFp8Heads{128, 128};

/// Of tokens times query heads. With the other limits, it keeps counts of blocks and bytes within 63 bits.
constexpr int64_t kMaxRows = int64_t{1} << 40;

/// What all attention kernels ask.
Status check(const Arguments& args);

/// That, and what `prefill` and `decode` ask besides.
Status check_for_tensor_cores(const Arguments& args, HeadLimits limits);

Status check_workspace(const Arguments& args, std::size_t bytes_needed);

Status check(const MergeArguments& args);

/// Such a call needs no pointers, and launches nothing.
inline bool has_no_rows(const Arguments& args) {
  return args.batch == 0 || args.total_q == 0 || args.max_seqlen_q == 0;
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
