#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace attnfuzz::recording {

/// What the command line says of a recording. It wins over the file.
struct Flags {
  std::map<std::string, std::string> settings;  ///< By the name of the SettingInfo.
  std::vector<std::string> tensors;             ///< ROLE=NAME
  std::vector<std::string> outputs;
  std::vector<std::string> lses;
  std::vector<std::string> ignored;
  bool inputs_only = false;  ///< The caller wants the exact answer, and has no output.
  /// is_causal is PyTorch's for packed tensors too, as a keyword of assert_attention is. Otherwise it is
  /// SGLang's for those.
  bool prefers_top_left = false;
};

struct SettingInfo {
  const char* name;   ///< With dashes for its underscores, that of its flag.
  std::string value;  ///< What its flag takes. It is empty for a flag that is only on or off.
  const char* help;
  const char* other_names = "";  ///< Separated by spaces.
};
std::span<const SettingInfo> all_settings();

/// Such as "--window-left".
std::string flag_of(std::string_view name);

}  // namespace attnfuzz::recording
