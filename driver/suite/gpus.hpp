// Choosing the GPUs that a run's workers are spread over.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace attnfuzz {

/// Each as CUDA_VISIBLE_DEVICES names it.
struct Gpus {
  std::vector<std::string> used;  ///< Empty if there is only one to use, which needs no choosing.
  std::vector<std::string> other_models;
};

/// Gives the name of a GPU's model, or throws an Error if it cannot be opened.
using OpenGpu = std::function<std::string(const std::string& gpu)>;

/// Up to `most` of those in `visible`, the value of CUDA_VISIBLE_DEVICES, or of all if that is null. As for
/// CUDA, the list ends before one that cannot be opened. Failures are shrunk on the first, where those of
/// another model might not show, so only its like are used.
Gpus find_gpus(const char* visible, int most, const OpenGpu& open);

/// For the end of a banner. Empty with one GPU, or none.
std::string gpus_text(const Gpus& gpus);

}  // namespace attnfuzz
