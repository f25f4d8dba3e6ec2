// FlashAttention-2 drops a left window that is as long as its K tensor, and then shifts its log-sum-exp as it
// does without a window. The oracle is not told the size of that tensor, which may be a whole cache.
#pragma once

#include "oracle/attention/judge.hpp"

namespace attnfuzz::oracle {

/// Removes the left window if it hides no key and the kernel's log-sum-exp shows that the kernel dropped it.
/// This applies only under AlibiShift::position_without_window.
Problem with_settled_window(const Problem& stated, std::span<const RequestOutputs> outputs);

}  // namespace attnfuzz::oracle
