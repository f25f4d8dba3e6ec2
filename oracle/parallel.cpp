#include "oracle/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace attnfuzz::oracle {

void parallel_for(std::int64_t count, int threads, const std::function<void(int, std::int64_t)>& task) {
  std::atomic<std::int64_t> next = 0;
  const auto work = [&](int worker) {
    try {
      for (std::int64_t index = next++; index < count; index = next++) task(worker, index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  // These futures wait for their threads when they are destroyed.
  std::vector<std::future<void>> others;
  for (int worker = 1; worker < std::min<std::int64_t>(threads, count); ++worker) {
    others.push_back(std::async(std::launch::async, work, worker));
  }
  work(0);
  for (std::future<void>& other : others) other.get();
}

}  // namespace attnfuzz::oracle
