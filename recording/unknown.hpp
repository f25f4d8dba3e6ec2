// Names that the reader does not use. A label such as `layer` is harmless. An option under an unknown name is
// not: a kernel that ignored it would pass, and one that obeyed it would fail.
#pragma once

#include <string_view>

#include "recording/attention/arrangement.hpp"

namespace attnfuzz::recording {

/// Whether callers pass or save something under this name on which the answer does not depend.
bool is_harmless(std::string_view name);

/// Whether the name is that of a reference's output or of a gradient.
bool is_spare_result(std::string_view name);

/// Whether the name sounds like that of some kernel's output, and not of a reference's.
bool may_name_output(std::string_view name);

/// Whether the name is that of a tensor, of an option, or of something harmless.
bool is_known_name(std::string_view name);

/// Throws an Error for the first of the unused arrays and keys that looks as if it changes the function.
/// `call` is null for a merge.
void rule_out_unknown(const Archive& unused, const Arrangement* call);

}  // namespace attnfuzz::recording
