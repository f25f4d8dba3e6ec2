// Keeps a generated case of gigabytes from exhausting the machine's memory.
#pragma once

#include <mutex>

#include "harness/worker/worker.hpp"

namespace attnfuzz {

class HugeCases {
 public:
  /// Runs the case. Huge ones run one at a time, and are skipped if there is too little memory for them.
  Outcome run(Worker& worker, const Case& c);

 private:
  std::mutex mutex_;
};

}  // namespace attnfuzz
