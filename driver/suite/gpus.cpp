#include "driver/suite/gpus.hpp"

#include <fmt/format.h>

#include <sstream>

#include "support/error.hpp"

namespace attnfuzz {
namespace {

constexpr int kMostGpus = 256;

std::vector<std::string> gpu_candidates(const char* visible) {
  std::vector<std::string> all;
  if (visible == nullptr) {
    for (int i = 0; i < kMostGpus; ++i) all.push_back(std::to_string(i));
    return all;
  }
  std::istringstream list(visible);
  for (std::string gpu; std::getline(list >> std::ws, gpu, ',') && !gpu.empty();) all.push_back(gpu);
  return all;
}

}  // namespace

Gpus find_gpus(const char* visible, int most, const OpenGpu& open) {
  const std::vector<std::string> candidates = gpu_candidates(visible);
  if (candidates.size() < 2 || most < 2) return {};
  Gpus gpus{{candidates.front()}};
  std::string model;
  for (std::size_t i = 1; i < candidates.size() && std::ssize(gpus.used) < most; ++i) {
    try {
      const std::string name = open(candidates[i]);
      // The first GPU is opened only if there is a second, because creating a context is slow.
      if (model.empty()) model = open(candidates.front());
      (name == model ? gpus.used : gpus.other_models).push_back(candidates[i]);
    } catch (const Error&) {
      break;
    }
  }
  if (gpus.used.size() == 1) gpus.used.clear();
  return gpus;
}

std::string gpus_text(const Gpus& gpus) {
  std::string text = gpus.used.empty() ? "" : fmt::format(", {} GPUs", gpus.used.size());
  if (!gpus.other_models.empty())
    text += fmt::format(", without GPU {} (another model)", fmt::join(gpus.other_models, " or "));
  return text;
}

}  // namespace attnfuzz
