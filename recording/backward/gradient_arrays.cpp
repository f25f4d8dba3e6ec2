#include "recording/backward/gradient_arrays.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "recording/gradient_names.hpp"
#include "recording/unknown.hpp"

namespace attnfuzz::recording {
namespace {

/// Names such as dk and d_v are also given to head sizes, which have no axes.
std::optional<Role> primal_of_array(const Array& array) {
  const std::optional<Role> role = primal_named(leaf_of(array.name));
  const bool is_of_operand = role && *role <= Role::out;
  return array.rank() >= (is_of_operand ? 2 : 1) && !is_reference_name(array.name) ? role : std::nullopt;
}

/// Returns the role and the array's name if the flag is one such as --tensor dq=NAME.
std::optional<std::pair<Role, std::string>> assigned_gradient(const std::string& pair) {
  const std::size_t equals = pair.find('=');
  const std::optional<Role> role = primal_named(pair.substr(0, equals));
  if (!role || equals == std::string::npos) return std::nullopt;
  return std::pair(*role, pair.substr(equals + 1));
}

bool is_named_by_flag(const Array& array, const Flags& flags) {
  return std::ranges::count(flags.outputs, array.name) > 0 ||
         std::ranges::any_of(flags.tensors,
                             [&](const auto& pair) { return pair.ends_with("=" + array.name); });
}

/// Whether the name is like dK_triton, q_grad_mine or grads/1.
bool sounds_like_gradient(const std::string& name) {
  constexpr std::string_view kWords = "grad grads gradient gradients";
  // has_word() splits dK after the d, unless the name is in lower case.
  const auto has = [&](std::string_view words) {
    return has_word(name, words) || has_word(plain_word(name), words);
  };
  const std::string unnumbered = name.substr(0, name.find_last_not_of("0123456789_./") + 1);
  return has("dq dk dv dkv dqkv") || (unnumbered != name && is_spelled(leaf_of(unnumbered), kWords)) ||
         (has(kWords) && has("q k v kv qkv query key value") && !has("proj weight"));
}

/// Finds an array that may be a gradient of Q, K or V, but whose name does not say which.
const Array* possible_gradient(const Archive& archive, const Flags& flags) {
  const auto found = std::ranges::find_if(archive.arrays, [&](const Array& array) {
    return array.rank() >= 2 && sounds_like_gradient(array.name) && !is_reference_name(array.name) &&
           !primal_of_array(array) && !is_named_by_flag(array, flags);
  });
  return found == archive.arrays.end() ? nullptr : &*found;
}

std::string gradient_name(Role primal) { return fmt::format("d{}", name_of(primal)); }

/// Moves the gradients from the forward call into `by_primal`.
void move_gradients(GradientArrays& all) {
  auto& [place, archive, flags] = all.forward;
  for (const std::string& pair : flags.tensors) {
    if (const auto assigned = assigned_gradient(pair))
      all.by_primal.insert_or_assign(assigned->first, array_for_flag(archive, assigned->second, "--tensor"));
  }
  const std::map<Role, Array> by_flags = all.by_primal;
  for (const Array& array : archive.arrays) {
    const std::optional<Role> role = primal_of_array(array);
    if (!role || by_flags.contains(*role) || is_named_by_flag(array, flags)) continue;
    if (const auto [first, fresh] = all.by_primal.try_emplace(*role, array); !fresh) {
      reject("both {0} and {1} could be {2}; give --tensor {2}={0} or --tensor {2}={1}",
             excerpt(first->second.name), excerpt(array.name), gradient_name(*role));
    }
  }
  std::erase_if(flags.tensors, [](const std::string& pair) { return assigned_gradient(pair).has_value(); });
  for (const auto& taken : all.by_primal)
    std::erase_if(archive.arrays, [&](const Array& array) { return array.name == taken.second.name; });
}

bool has_forward_output(const RecordedCall& call) {
  const auto is_output = [](const Array& array) {
    return role_named(leaf_of(array.name)) == Role::out || (array.rank() >= 2 && may_name_output(array.name));
  };
  return !call.flags.outputs.empty() || call.flags.assigns("out") ||
         std::ranges::any_of(call.archive.arrays, is_output);
}

void require_wanted(const std::string& list, GradientArrays& all) {
  const std::vector<std::string_view> wanted = words_of_list(list, ", ");
  for (const std::string_view name : wanted) {
    const std::optional<Role> primal = primal_named(name);
    if (primal ? all.find(*primal) == nullptr : !has_forward_output(all.forward))
      throw NoOutput(
          fmt::format("has no {}, which its option {} asks for", excerpt(std::string(name)), kWantedKey));
  }
  if (std::ranges::count(wanted, "out") > 0) return;
  std::erase_if(all.forward.archive.arrays,
                [](const Array& array) { return is_among(array.name, "out lse"); });
}

}  // namespace

bool has_gradients(const Archive& archive, const Flags& flags) {
  const auto is_returned = [&](const Array& array) {
    return primal_of_array(array) && is_returned_gradient(leaf_of(array.name)) &&
           !is_named_by_flag(array, flags);
  };
  const auto is_assigned = [](const std::string& pair) { return assigned_gradient(pair).has_value(); };
  return std::ranges::any_of(archive.arrays, is_returned) ||
         std::ranges::any_of(flags.tensors, is_assigned) ||
         std::ranges::count(archive.metadata, kWantedKey, &Entry::key) > 0 ||
         possible_gradient(archive, flags) != nullptr;
}

GradientArrays take_gradients(const RecordedCall& call) {
  GradientArrays all{call};
  move_gradients(all);
  auto& [place, archive, flags] = all.forward;
  const bool has_dout = all.find(Role::out) != nullptr;
  if (const auto wanted = std::ranges::find(archive.metadata, kWantedKey, &Entry::key);
      wanted != archive.metadata.end()) {
    require_wanted(wanted->value, all);
    archive.metadata.erase(wanted);
  }
  if (!has_dout && !all.by_primal.empty()) {
    reject(
        "has the gradient {0}, but no dout, the gradient of the output that the backward pass was given; add "
        "dout, or give --ignore {0} to judge only the forward pass",
        excerpt(all.by_primal.begin()->second.name));
  }
  if (const Array* array = possible_gradient(archive, flags)) {
    reject(
        "{0} may be a gradient, but is not a name that attnfuzz knows; give --tensor dq={0}, or the same "
        "with "
        "dk, dv or dout, or --ignore {0}",
        excerpt(array->name));
  }
  if (!has_dout) throw Error("has no dout; " + contents_of(call.archive));
  flags.inputs_only = flags.inputs_only || !has_forward_output(all.forward);
  return all;
}

}  // namespace attnfuzz::recording
