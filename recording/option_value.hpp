// The value of one option, as a flag or a file spells it.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "problem/tensor/dtype.hpp"
#include "recording/io/array.hpp"
#include "recording/io/metadata.hpp"

namespace attnfuzz::recording {

inline constexpr auto k16BitDtypes = EnumSet<Dtype>::where([](Dtype dtype) { return bytes_of(dtype) == 2; });

/// Offers the user a choice of types, such as "--dtype fp16 or --dtype bf16".
std::string type_choices(std::string_view flag, EnumSet<Dtype> types);

/// Lists what a flag takes, as in "fp16|bf16".
template <NamedEnum E>
std::string choices(EnumSet<E> values = EnumSet<E>::where([](E) { return true; })) {
  std::string text;
  for (const E value : values.members()) text.append(text.empty() ? "" : "|").append(name_of(value));
  return text;
}

/// Converts to fp32. A value beyond the range of fp32 becomes an infinity.
inline float to_fp32(double value) {
  return std::abs(value) > largest_finite(Dtype::fp32) ? std::copysign(INFINITY, value) : value;
}

/// Each accessor throws an Error that names the origin if the text is not of the kind that it reads.
struct OptionValue {
  std::string origin;  ///< The flag, or the key in the file.
  std::string text;
  std::optional<Array> array;  ///< Set if the value came from an array, whose numbers `text` lists.

  [[noreturn]] void refuse(const std::string& wanted) const;
  bool is_flag() const { return origin.starts_with("--"); }
  bool is_none() const;

  double number(const char* wanted = "a number") const;
  /// A value beyond the range of int is clamped to it.
  int whole() const;
  int whole(int low, int high) const;
  std::vector<int> wholes(int low, int high) const;
  bool truth() const;
  std::vector<float> descales() const;

  template <NamedEnum E>
  E choice(const std::string& word) const {
    for (const E value : every<E>()) {
      if (plain_word(name_of(value)) == word) return value;
    }
    refuse(fmt::format("one of {}", fmt::join(names(E{}), ", ")));
  }
  template <NamedEnum E>
  E choice() const {
    return choice<E>(plain_word(text));
  }

  /// Reads a type of 16 or 32 bits. It also accepts the str() of a PyTorch or NumPy type, as fp8() does.
  Dtype dtype() const;
  /// Returns nothing unless the text names an FP8 type. Plain "fp8" means e4m3, as in vLLM.
  std::optional<Storage> fp8() const;
};

}  // namespace attnfuzz::recording
