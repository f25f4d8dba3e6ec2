// What the user says about a recording, with flags of `attnfuzz judge` or with Python keywords.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace attnfuzz::recording {

/// A flag overrides whatever the file says.
struct Flags {
  std::map<std::string, std::string> settings;  ///< Keyed by SettingInfo::name.
  std::vector<std::string> tensors;             ///< Each is ROLE=NAME.
  std::vector<std::string> outputs;
  std::vector<std::string> lses;
  std::vector<std::string> ignored;
  bool inputs_only = false;  ///< The caller wants the exact answer, and has no output.
  /// Whether is_causal means top-left alignment for packed tensors too, as it does in assert_attention.
  /// Otherwise it means bottom-right for packed tensors, as in SGLang.
  bool prefers_top_left = false;

  /// Whether a --tensor flag names the array for this role.
  bool assigns(const std::string& role) const {
    return std::ranges::any_of(tensors,
                               [&](const std::string& pair) { return pair.starts_with(role + "="); });
  }
};

/// One option that a file or a flag can set. `attnfuzz judge --help` prints these.
struct SettingInfo {
  const char* name;   ///< The key in a file. The flag has dashes in place of the underscores.
  std::string value;  ///< What its flag takes. It is empty for a flag that is only on or off.
  std::string help;
  const char* other_names = "";  ///< Separated by spaces.
};
std::span<const SettingInfo> all_settings();

/// The roles and settings that only one operation has. In a call of attention, such a name is unknown.
struct OwnFlags {
  const char* operation;  ///< Such as "the delta rule".
  std::vector<std::string_view> roles;
  std::span<const SettingInfo> settings;
};
std::vector<OwnFlags> own_flags();

/// Returns the flag for a setting, such as "--window-left" for "window_left".
std::string flag_of(std::string_view name);

/// Lists the values of --kv-format.
std::string scaled_format_names();

}  // namespace attnfuzz::recording
