#include "recording/option_value.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cfloat>
#include <climits>
#include <cmath>

#include "support/error.hpp"

namespace attnfuzz::recording {
namespace {

/// "float16" for torch.float16, or for <class 'numpy.float16'>.
std::string type_word(std::string_view text) {
  std::string word = plain_word(text);
  word.erase(0, word.rfind('.') + 1);
  if (word.ends_with("'>")) word.resize(word.size() - 2);
  return word;
}

}  // namespace

bool is_among(std::string_view word, std::string_view words) {
  for (std::size_t at = 0; at < words.size();) {
    const std::size_t end = std::min(words.find(' ', at), words.size());
    if (words.substr(at, end - at) == word) return true;
    at = end + 1;
  }
  return false;
}

std::vector<std::string_view> words_of_list(std::string_view words) {
  std::vector<std::string_view> all;
  for (std::size_t at = 0; at < words.size(); at += all.back().size() + 1)
    all.push_back(words.substr(at, words.find(' ', at) - at));
  return all;
}

void OptionValue::refuse(const std::string& wanted) const {
  throw Error(fmt::format("{} must be {}, not \"{}\"", excerpt(origin), wanted, excerpt(text)));
}

bool OptionValue::is_none() const {
  return plain_word(text).empty() || is_among(plain_word(text), "none null");
}

double OptionValue::number(const char* wanted) const {
  const auto numbers = numbers_in(text);
  if (!numbers || numbers->size() != 1 || !(std::abs(numbers->front()) <= FLT_MAX)) refuse(wanted);
  return numbers->front();
}

int OptionValue::whole() const {
  const double value = number("a whole number");
  if (value != std::floor(value)) refuse("a whole number");
  return static_cast<int>(std::clamp<double>(value, INT_MIN, INT_MAX));
}

int OptionValue::whole(int low, int high) const {
  if (whole() < low || whole() > high) refuse(fmt::format("from {} to {}", low, high));
  return whole();
}

bool OptionValue::truth() const {
  if (is_among(plain_word(text), "yes on no off")) return is_among(plain_word(text), "yes on");
  const double value = number("true or false");
  if (value != 0 && value != 1) refuse("true or false");
  return value == 1;
}

Dtype OptionValue::dtype() const {
  const std::string word = type_word(text);
  if (is_among(word, "bf16 bfloat16")) return Dtype::bf16;
  if (is_among(word, "fp16 float16 half f16")) return Dtype::fp16;
  if (is_among(word, "fp32 float32 float f32")) return Dtype::fp32;
  refuse("one of " + kWideDtypes.text());
}

std::optional<Storage> OptionValue::fp8() const {
  using enum Storage::Kind;
  std::string word = type_word(text);
  if (is_among(word.substr(0, word.find('_')), "fp8 float8 f8")) word.erase(0, word.find('_') + 1);
  if (is_among(word, "fp8 float8 e4m3fn")) return Storage{e4m3};
  for (const Storage::Kind kind : {e4m3, e5m2, e4m3fnuz, e5m2fnuz}) {
    if (word == Storage{kind}.name()) return Storage{kind};
  }
  return std::nullopt;
}

}  // namespace attnfuzz::recording
