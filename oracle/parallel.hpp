#pragma once

#include <cstdint>
#include <functional>

namespace attnfuzz::oracle {

/// Calls `task(worker, index)` for each index below `count`, with `worker` below `threads`. The calling
/// thread is worker 0. If a task throws, no further task starts and the caller gets the exception.
void parallel_for(std::int64_t count, int threads, const std::function<void(int, std::int64_t)>& task);

}  // namespace attnfuzz::oracle
