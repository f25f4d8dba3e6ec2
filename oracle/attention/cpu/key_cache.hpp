#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "oracle/attention/bound/magnitudes.hpp"
#include "oracle/attention/cpu/product.hpp"
#include "oracle/attention/geometry.hpp"
#include "oracle/attention/inputs.hpp"

namespace attnfuzz::oracle {

/// Reads the vector of one token and head, converted to fp32.
void read_vector(const TensorView& tensor, std::int64_t token, std::int64_t head, std::span<float> target);

/// K and V of one request and KV head, in fp32 and packed for multiply(). Keys are indexed as in the request.
class KeyCache {
 public:
  void load(const Heads& heads, const RequestInputs& request, int kv_head, const KeyRange& keys);

  /// The first key of the panel that holds `key`.
  std::int64_t panel_start(std::int64_t key) const { return key - (key - first_) % kPanel; }

  /// K as [qk_size, keys], starting at `key`, which must be the first of a panel.
  Panels k_from(std::int64_t key) const {
    return {k_.data() + (key - first_) * qk_size_, kPanel * qk_size_, kPanel, k_is_tame_};
  }
  /// V as [keys, v_size]. A vector that is not finite is stored as zeros, so that it cannot turn a zero
  /// weight into NaN. Rows that do see it get an infinite bound from its Magnitudes.
  Panels v_from(std::int64_t key) const {
    return {v_.data() + (key - first_) * v_stride_, kPanel, v_stride_, v_is_tame_};
  }

  const Magnitudes& k_magnitudes(std::int64_t key) const { return k_magnitudes_[key - first_]; }
  const Magnitudes& v_magnitudes(std::int64_t key) const { return v_magnitudes_[key - first_]; }

 private:
  std::int64_t first_ = 0;
  std::int64_t qk_size_ = 0;
  std::int64_t v_stride_ = 0;
  bool k_is_tame_ = false;
  bool v_is_tame_ = false;
  std::vector<float> k_;
  std::vector<float> v_;
  std::vector<float> one_key_;
  std::vector<Magnitudes> k_magnitudes_;
  std::vector<Magnitudes> v_magnitudes_;
};

}  // namespace attnfuzz::oracle
