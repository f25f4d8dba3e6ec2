// Separates the gradients in a recording from its forward call.
#pragma once

#include <map>

#include "recording/calls.hpp"
#include "recording/roles.hpp"

namespace attnfuzz::recording {

/// An exported case lists under this key the tensors that its kernel must return, as in "out,dq,dk,dv". If
/// the list lacks out, the output and the log-sum-exp in the case are inputs of the backward pass.
inline constexpr const char* kWantedKey = "to_judge";

struct GradientArrays {
  /// The call without its gradients. If it has no output to judge, its flags ask for the inputs alone.
  RecordedCall forward;
  /// Each is keyed by the role of the tensor that it belongs to. There is always one for Role::out.
  std::map<Role, Array> by_primal;

  const Array* find(Role primal) const {
    const auto found = by_primal.find(primal);
    return found == by_primal.end() ? nullptr : &found->second;
  }
};

/// Whether the call has, or may have, a gradient that a backward pass returned, or is still waiting for one.
bool has_gradients(const Archive& archive, const Flags& flags);

/// Throws an Error if there is no dO, or if an array may be a gradient but would not be judged. It throws
/// NoOutput if an exported case lacks one of its results.
GradientArrays take_gradients(const RecordedCall& call);

}  // namespace attnfuzz::recording
