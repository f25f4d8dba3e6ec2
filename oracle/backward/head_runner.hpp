// Runs the stages on one head after another, each on the processor that suits it.
#pragma once

#include "oracle/backward/exact.hpp"
#include "oracle/backward/staging.hpp"

namespace attnfuzz::oracle::backward {

class HeadRunner {
 public:
  /// With `may_use_gpu`, the default precision takes the large heads to the GPU.
  HeadRunner(const Problem& problem, Precision precision, bool may_use_gpu)
      : problem_(problem), precision_(precision), may_use_gpu_(may_use_gpu) {}

  /// The head, with its inputs and results, lasts until the next call.
  const Head& run(const HeadPlace& place, Sums sums = Sums::worst_case);

 private:
  bool try_on_gpu(const HeadPlace& place, Sums sums);

  const Problem& problem_;
  Precision precision_;
  bool may_use_gpu_;
  StagedHead staged_;
  std::vector<std::byte> scratch_;
};

}  // namespace attnfuzz::oracle::backward
