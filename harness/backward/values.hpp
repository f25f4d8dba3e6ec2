// The further inputs of a backward call, in logical order.
#pragma once

#include "harness/attention/logical.hpp"
#include "oracle/backward/gradients.hpp"
#include "problem/backward/pass.hpp"

namespace attnfuzz::backward {

struct LogicalUpstream {
  DenseTensor dout;
  DenseTensor dlse;  ///< It is empty unless the case has one.
};

LogicalUpstream make_upstream(const Pass& c);
/// Returns one view for each request.
std::vector<oracle::backward::Upstream> views_of(const Call& call, const LogicalUpstream& upstream);

/// The output and the log-sum-exp that an ideal forward pass would have saved.
LogicalOutputs saved_results(const oracle::backward::Gradients& exact, Dtype dtype);

}  // namespace attnfuzz::backward
