// The names under which a recording holds the tensors and the options of a call of the delta rule.
#pragma once

#include <map>

#include "recording/flags.hpp"
#include "recording/option_value.hpp"

namespace attnfuzz::recording {

// clang-format off
enum class DeltaRole {
  q, k, v, g, beta, out, cu_seqlens, initial_state, final_state, state_indices, num_accepted, has_initial_state,
  a_log, dt_bias
};
constexpr auto names(DeltaRole) {
  return std::array{"q", "k", "v", "g", "beta", "out", "cu_seqlens", "initial_state", "final_state",
                    "state_indices", "num_accepted", "has_initial_state", "a_log", "dt_bias"};
}
// clang-format on

std::optional<DeltaRole> delta_role_named(std::string_view name);
std::span<const SettingInfo> delta_settings();

/// Whether the call has a beta, a gate or a state, or a flag says that it is one of the delta rule.
bool is_delta_call(const Archive& archive, const Flags& flags);

/// Sorts a call's items into tensors and options. Throws an Error for any other that may change the answer.
class DeltaItems {
 public:
  DeltaItems(const Archive& archive, const Flags& flags);

  const Array* find(DeltaRole role) const;
  const Array& require(DeltaRole role) const;
  /// Takes the name of one of delta_settings(), or scale, layout, dtype or out_dtype.
  const OptionValue* option(const char* name) const;
  bool is_on(const char* name) const { return option(name) != nullptr && option(name)->truth(); }

 private:
  /// Returns whether the item is an option, or the list of a tensor.
  bool add_option(const OptionValue& stated, const Flags& flags);

  std::map<DeltaRole, Array> tensors_;
  std::map<std::string, OptionValue> options_;
};

}  // namespace attnfuzz::recording
