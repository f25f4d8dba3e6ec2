#include "oracle/attention/cpu/key_cache.hpp"

#include <algorithm>
#include <cmath>

namespace attnfuzz::oracle {
namespace {

template <Dtype kDtype>
void read_contiguous(const std::byte* source, std::span<float> target) {
  for (std::size_t c = 0; c < target.size(); ++c) target[c] = load(kDtype, source + c * bytes_of(kDtype));
}

}  // namespace

void read_vector(const TensorView& tensor, std::int64_t token, std::int64_t head, std::span<float> target) {
  if (tensor.column_stride != 1) {
    for (std::int64_t c = 0; c < std::ssize(target); ++c) target[c] = tensor.at(token, head, c);
    return;
  }
  const std::byte* source = tensor.address(token, head, 0);
  switch (tensor.dtype) {
    case Dtype::fp16: return read_contiguous<Dtype::fp16>(source, target);
    case Dtype::bf16: return read_contiguous<Dtype::bf16>(source, target);
    case Dtype::fp32: return read_contiguous<Dtype::fp32>(source, target);
    case Dtype::e4m3: return read_contiguous<Dtype::e4m3>(source, target);
    case Dtype::e5m2: return read_contiguous<Dtype::e5m2>(source, target);
  }
}

void KeyCache::load(const Heads& heads, const RequestInputs& request, int kv_head, const KeyRange& keys) {
  first_ = keys.begin;
  qk_size_ = heads.qk_size;
  v_stride_ = whole_panels(heads.v_size);
  // Padding is not cleared, because it only affects columns of a product that are never read.
  k_.resize(whole_panels(keys.size()) * qk_size_);
  v_.resize(keys.size() * v_stride_);
  one_key_.resize(qk_size_);
  k_magnitudes_.resize(keys.size());
  v_magnitudes_.resize(keys.size());
  k_is_tame_ = v_is_tame_ = true;
  vectorised([&] {
    for (std::int64_t j = 0; j < keys.size(); ++j) {
      read_vector(request.k, first_ + j, kv_head, one_key_);
      k_magnitudes_[j] = magnitudes_of(one_key_, request.k.dtype);
      float* column = k_.data() + j / kPanel * kPanel * qk_size_ + j % kPanel;
      for (std::int64_t c = 0; c < qk_size_; ++c) column[c * kPanel] = one_key_[c];

      const std::span<float> v(v_.data() + j * v_stride_, heads.v_size);
      read_vector(request.v, first_ + j, kv_head, v);
      v_magnitudes_[j] = magnitudes_of(v, request.v.dtype);
      if (std::isinf(v_magnitudes_[j].largest)) std::fill(v.begin(), v.end(), 0.0F);
      k_is_tame_ = k_is_tame_ && is_tame(one_key_);
      v_is_tame_ = v_is_tame_ && is_tame(v);
    }
  });
}

}  // namespace attnfuzz::oracle
