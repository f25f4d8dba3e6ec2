// The GPU oracle's six kernels.
#pragma once

#include "oracle/attention/gpu/finish.hpp"
#include "oracle/attention/gpu/score.hpp"
#include "oracle/attention/gpu/weigh.hpp"
#include "oracle/attention/gpu/widen.hpp"

namespace attnfuzz::oracle::gpu {

template <class On>
constexpr std::size_t shared_bytes_of(Kernel kernel) {
  if (kernel == Kernel::widen_queries) return sizeof(typename Widen<On>::Shared);
  if (kernel == Kernel::score) return sizeof(typename Score<On>::Shared);
  return kernel == Kernel::weigh ? sizeof(typename Weigh<On>::Shared) : 0;
}

/// The entry point of each thread.
template <class On>
ORACLE_DEVICE void run_thread(Kernel kernel, const Round& round) {
  switch (kernel) {
    case Kernel::widen_keys: return Widen<On>::keys(round);
    case Kernel::widen_queries:
      return Widen<On>::queries(round, On::template shared<typename Widen<On>::Shared>());
    case Kernel::score: return Score<On>(round, On::template shared<typename Score<On>::Shared>()).run();
    case Kernel::normalise: return normalise<On>(round);
    case Kernel::weigh: return Weigh<On>(round, On::template shared<typename Weigh<On>::Shared>()).run();
    case Kernel::finish: return finish<On>(round);
  }
}

}  // namespace attnfuzz::oracle::gpu
