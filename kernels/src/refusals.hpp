// Validates the kernels' arguments. Each check returns success, or a refusal with its reason.
#pragma once

#include "attnfuzz/kernels/backward.hpp"
#include "common.hpp"

namespace attnfuzz::kernels::inline SIMT_BACK_END::detail {

constexpr int kMaxQkSize = 576;
constexpr int kMaxVSize = 512;

/// The largest head sizes that a tensor-core kernel accepts.
struct HeadLimits {
  int qk;
  int v;
};
constexpr HeadLimits kPrefillHeads{256, 256};
constexpr HeadLimits kDecodeHeads{kMaxQkSize, kMaxVSize};
constexpr HeadLimits kFp8Heads{128, 128};

/// The limit on tokens times query heads. With the others, it keeps block and byte counts within 63 bits.
constexpr int64_t kMaxRows = int64_t{1} << 40;

/// Checks the requirements of all attention kernels.
Status check(const Arguments& args);

/// Checks those, and the further requirements of `prefill` and `decode`.
Status check_for_tensor_cores(const Arguments& args, HeadLimits limits);

Status check_workspace(const Arguments& args, std::size_t bytes_needed);

Status check(const MergeArguments& args);

/// Checks the requirements of both backward kernels, apart from the workspace.
Status check(const BackwardArguments& args);

/// Checks those, and the further requirements of `backward`.
Status check_for_tensor_cores(const BackwardArguments& arguments, int largest_head);

/// A call without rows needs no pointers, and launches nothing.
inline bool has_no_rows(const Arguments& args) {
  return args.batch == 0 || args.total_q == 0 || args.max_seqlen_q == 0;
}

/// A backward call without keys needs neither dk nor dv.
inline bool has_no_keys(const BackwardArguments& args) {
  return args.forward.batch == 0 || args.total_k == 0 || args.forward.max_seqlen_k == 0;
}

}  // namespace attnfuzz::kernels::inline SIMT_BACK_END::detail
