// Checks the names in a file that the reader does not use. A label such as `layer` is harmless. An option
// under an unknown name is not, because a kernel that ignored it would pass and one that obeyed it would
// fail.
#pragma once

#include <string_view>

#include "recording/io/array.hpp"

namespace attnfuzz::recording {

/// Returns the items of a call that are not used, are not None, and are neither options nor harmless labels.
Archive unused_items(Archive archive, const std::function<bool(const std::string&)>& is_used);

/// Whether the name is that of a reference implementation's result, such as out_ref.
bool is_reference_name(std::string_view name);

/// Whether the name is that of a reference's output or of a gradient.
bool is_spare_result(std::string_view name);

/// Whether the name sounds like that of some kernel's output, and not of a reference's.
bool may_name_output(std::string_view name);

/// Whether the name is that of a tensor, of an option, or of something harmless.
bool is_known_name(std::string_view name);

/// Whether any word of the name is in `list`. Words end at punctuation, digits and changes of case.
bool has_word(std::string_view name, std::string_view list);

/// Whether the name sounds like sequence lengths, and not like an option.
bool sounds_like_lengths(std::string_view name);

/// An unused array or metadata key, with what is known of its value.
struct Unused {
  std::string name;
  std::string text;                            ///< After plain_word(). It is empty for an array.
  std::optional<std::vector<double>> numbers;  ///< Set for a number or a short list.
  const Array* array = nullptr;

  bool is_all(double value) const {
    return numbers && std::ranges::count(*numbers, value) == std::ssize(*numbers);
  }
};

/// Returns why an unused item is suspect, as words that follow its name, or else an empty string.
using Suspicion = std::function<std::string(const Unused&)>;

/// Throws an Error for the first unused item that looks as if it changes the answer. `also` is an operation's
/// own further check.
void rule_out_unknown(const Archive& unused, const Suspicion& also = nullptr);

}  // namespace attnfuzz::recording
