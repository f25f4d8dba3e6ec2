#include "harness/memory/tensor_memory.hpp"

namespace attnfuzz {

TensorMemory* gpu_memory() { return nullptr; }

}  // namespace attnfuzz
