#pragma once

#include <cstdint>
#include <functional>

namespace attnfuzz::oracle {

/// Calls `task(worker, index)` for each index below `count`, with `worker` below `threads`. The caller is
/// worker 0, and no thread starts if it is the only one. An exception stops the rest and comes back to the
/// caller.
void parallel_for(std::int64_t count, int threads, const std::function<void(int, std::int64_t)>& task);

}  // namespace attnfuzz::oracle
