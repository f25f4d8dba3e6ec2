#include "recording/gradient_names.hpp"

namespace attnfuzz::recording {
namespace {

std::optional<Role> differentiable_role(std::string_view name) {
  using enum Role;
  constexpr std::array kDifferentiable{q,    k,      v,    kv,     out,  lse, alibi_slopes, sinks, mask,
                                       bias, q_nope, q_pe, k_nope, k_pe, qv};
  const std::optional<Role> role = name == "outputs" ? out : role_named(name);
  return role && std::ranges::count(kDifferentiable, *role) > 0 ? role : std::nullopt;
}

}  // namespace

std::optional<Role> primal_named(std::string_view name) {
  const std::string spelled = plain_word(name);
  std::string_view word = spelled;
  // One of PyTorch's operators calls its argument grad_out_.
  if (word.ends_with('_')) word.remove_suffix(1);
  for (const std::string_view prefix : {"d", "d_", "grad", "grad_"}) {
    if (!word.starts_with(prefix)) continue;
    if (const auto role = differentiable_role(word.substr(prefix.size()))) return role;
  }
  for (const std::string_view suffix : {"_grad", ".grad"}) {
    if (word.ends_with(suffix)) return differentiable_role(word.substr(0, word.size() - suffix.size()));
  }
  return std::nullopt;
}

bool is_returned_gradient(std::string_view name) {
  const std::optional<Role> role = primal_named(name);
  return role && role != Role::out && role != Role::lse;
}

std::string with_short_gradient_name(const std::string& path) {
  const std::size_t last = path.find_last_of("./");
  if (last == std::string::npos || last == 0) return path;
  const std::size_t start = path.find_last_of("./", last - 1) + 1;
  const std::string outer = path.substr(start, last - start);
  const std::string inner = path.substr(last + 1);
  if (is_spelled(outer, "grads gradients") && differentiable_role(inner))
    return path.substr(0, start) + "d" + inner;
  // The name q.grad is understood as it is, so it is kept for messages.
  const bool is_plain = start == 0 && path[last] == '.';
  return inner == "grad" && differentiable_role(outer) && !is_plain ? path.substr(0, start) + "d" + outer
                                                                    : path;
}

}  // namespace attnfuzz::recording
