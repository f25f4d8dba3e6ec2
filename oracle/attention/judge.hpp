#pragma once

#include <span>

#include "oracle/attention/inputs.hpp"
#include "problem/result/verdict.hpp"

namespace attnfuzz::oracle {

struct RequestOutputs {
  TensorView out;  ///< [q_len, heads.q, heads.v_size]
  TensorView lse;  ///< [q_len, heads.q, 1]; `data` is null if the subject gives none.
};

/// Compares the wanted rows of `outputs`, one per request, with the exact answer and its bound. An element
/// outside its bound is reported only after the multiprecision oracle has confirmed it. If there is none, the
/// rows take the statistical test. The result does not depend on the thread count.
Verdict judge(const Problem& stated, std::span<const RequestOutputs> outputs, const Method& method = {});

/// Whether the wanted rows need at least `least` multiply-adds, and reuse the keys enough to justify a copy.
bool pays_on_gpu(const Problem& problem, double least);

namespace gpu {
struct Oracle;
}

/// Runs judge() with the GPU oracle on any Machine, real or emulated. The host must be able to read the
/// tensors.
Verdict judge_on(const gpu::Oracle& oracle, const Problem& stated, std::span<const RequestOutputs> outputs,
                 const Method& method = {});

}  // namespace attnfuzz::oracle
