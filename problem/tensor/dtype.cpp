#include "problem/tensor/dtype.hpp"

#include "support/simd.hpp"

namespace attnfuzz {
namespace {

template <Dtype kDtype>
void store_all(std::span<const float> values, std::byte* target) {
  for (std::size_t i = 0; i < values.size(); ++i)
    store(kDtype, saturated(kDtype, values[i]), target + i * bytes_of(kDtype));
}

}  // namespace

void store_saturating(Dtype dtype, std::span<const float> values, std::byte* target) {
  vectorised([=] {
    switch (dtype) {
      case Dtype::fp16: return store_all<Dtype::fp16>(values, target);
      case Dtype::bf16: return store_all<Dtype::bf16>(values, target);
      case Dtype::fp32: return store_all<Dtype::fp32>(values, target);
      case Dtype::e4m3: return store_all<Dtype::e4m3>(values, target);
      case Dtype::e5m2: return store_all<Dtype::e5m2>(values, target);
    }
  });
}

float round_to(Dtype dtype, float value) {
  std::array<std::byte, sizeof value> stored{};
  store(dtype, value, stored.data());
  return load(dtype, stored.data());
}

}  // namespace attnfuzz
