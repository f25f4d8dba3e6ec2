#include "harness/device.hpp"
#include "problem/error.hpp"

namespace attnfuzz {

std::unique_ptr<Device> open_cuda() { throw Error("this attnfuzz was built without the CUDA Toolkit"); }

}  // namespace attnfuzz
