// The names that people give to gradients, such as dq, grad_output and k.grad.
#pragma once

#include "recording/roles.hpp"

namespace attnfuzz::recording {

/// Returns the role of the tensor whose gradient has this name. The name has no path.
std::optional<Role> primal_named(std::string_view name);

/// Whether this names a gradient that a backward pass returns, and not one that it is given, such as dO.
bool is_returned_gradient(std::string_view name);

/// Rewrites paths such as grads/q and layer0.q.grad as dq and layer0.dq, so that they are not taken for a Q.
/// Other paths are returned unchanged.
std::string with_short_gradient_name(const std::string& path);

}  // namespace attnfuzz::recording
