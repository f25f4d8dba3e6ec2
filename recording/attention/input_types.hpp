// Works out the types in which the kernel received Q, K and V. A tensor is taken to be FP8 only if the file
// or a flag says so, and never because of its values alone.
#pragma once

#include <optional>

#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

struct InputTypes {
  Dtype q = Dtype::fp32;
  Dtype k = Dtype::fp32;
  Dtype v = Dtype::fp32;
  /// Set if the inputs are taken to be fp32 although this 16-bit type holds all their values.
  std::optional<Dtype> also_fits;
};

/// Looks only at the elements that belong to a request. Throws an Error for a type that cannot be inferred,
/// or that the oracle does not model.
InputTypes input_types(const Arrangement& call, const Settings& settings, Notes& notes);

/// Whether the array holds bytes whose FP8 variant is not stated anywhere. Such bytes are read as e4m3.
bool is_unnamed_fp8(const Array& array, const Settings& settings);

/// Once the types are known, drops the descales of tensors that are not FP8, and supplies the missing ones.
void settle_descales(const InputTypes& types, const Settings& settings, Arrangement& call);

}  // namespace attnfuzz::recording
