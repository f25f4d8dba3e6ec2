// The value of one option, as a flag or a file spells it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "problem/tensor/dtype.hpp"
#include "recording/io/array.hpp"
#include "recording/io/metadata.hpp"

namespace attnfuzz::recording {

/// Whether `word` is among the `words`, which spaces separate.
bool is_among(std::string_view word, std::string_view words);
std::vector<std::string_view> words_of_list(std::string_view words);

/// A reader throws an Error that names the origin if the text is not what it wants.
struct OptionValue {
  std::string origin;  ///< The flag, or the key in the file.
  std::string text;
  std::optional<Array> array;  ///< Set if the text lists an array's numbers.

  [[noreturn]] void refuse(const std::string& wanted) const;
  bool is_flag() const { return origin.starts_with("--"); }
  bool is_none() const;

  double number(const char* wanted = "a number") const;
  /// Anything larger than an int holds is as good as the largest.
  int whole() const;
  int whole(int low, int high) const;
  bool truth() const;

  template <NamedEnum E>
  E choice(const std::string& word) const {
    EnumSet<E> others;
    for (const E value : every<E>()) {
      if (plain_word(name_of(value)) == word) return value;
      others.set(value);
    }
    refuse("one of " + others.text());
  }
  template <NamedEnum E>
  E choice() const {
    return choice<E>(plain_word(text));
  }

  // Both also take what str() makes of a PyTorch or NumPy type.
  /// One of 16 or 32 bits.
  Dtype dtype() const;
  /// Unset for a type that is not FP8, or no type. Plain fp8 is e4m3, as in vLLM.
  std::optional<Storage> fp8() const;
};

}  // namespace attnfuzz::recording
