// Chooses the GPUs that a run's workers are spread over.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace attnfuzz {

/// Each GPU is named as in CUDA_VISIBLE_DEVICES.
struct Gpus {
  std::vector<std::string> used;  ///< Empty if there is only one usable GPU.
  std::vector<std::string> other_models;
};

/// Gives the name of a GPU's model, or throws an Error if it cannot be opened.
using OpenGpu = std::function<std::string(const std::string& gpu)>;

/// Returns up to `most` GPUs from `visible`, the value of CUDA_VISIBLE_DEVICES (null means all). As in CUDA,
/// the list ends at the first GPU that cannot be opened. Only GPUs of the first one's model are used, because
/// failures are shrunk on the first GPU and might not reproduce on another model.
Gpus find_gpus(const char* visible, int most, const OpenGpu& open);

/// Returns text for the end of the banner. It is empty if there is at most one GPU.
std::string gpus_text(const Gpus& gpus);

}  // namespace attnfuzz
