#include "recording/option_value.hpp"

#include <algorithm>
#include <cfloat>
#include <climits>

namespace attnfuzz::recording {
namespace {

/// Reduces "torch.float16" or "<class 'numpy.float16'>" to "float16".
std::string type_word(std::string_view text) {
  std::string word = plain_word(text);
  word.erase(0, word.rfind('.') + 1);
  if (word.ends_with("'>")) word.resize(word.size() - 2);
  return word;
}

}  // namespace

std::string type_choices(std::string_view flag, EnumSet<Dtype> types) {
  std::string text;
  for (const Dtype type : types.members())
    text += fmt::format("{}{} {}", text.empty() ? "" : " or ", flag, name_of(type));
  return text;
}

void OptionValue::refuse(const std::string& wanted) const {
  reject("{} must be {}, not \"{}\"", excerpt(origin), wanted, excerpt(text));
}

bool OptionValue::is_none() const { return plain_word(text).empty() || is_spelled(text, "none null"); }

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

std::vector<int> OptionValue::wholes(int low, int high) const {
  const auto numbers = numbers_in(text);
  const auto is_wanted = [&](double x) { return x >= low && x <= high && x == std::floor(x); };
  if (!numbers || numbers->empty() || !std::ranges::all_of(*numbers, is_wanted))
    refuse(fmt::format("one or more whole numbers from {} to {}", low, high));
  return {numbers->begin(), numbers->end()};
}

bool OptionValue::truth() const {
  if (is_spelled(text, "yes on no off")) return is_spelled(text, "yes on");
  const double value = number("true or false");
  if (value != 0 && value != 1) refuse("true or false");
  return value == 1;
}

std::vector<float> OptionValue::descales() const {
  const auto numbers = numbers_in(text);
  if (!numbers) refuse("one number, or one for each KV head, or one for each request and KV head");
  std::vector<float> values(numbers->size());
  std::ranges::transform(*numbers, values.begin(), to_fp32);
  return values;
}

Dtype OptionValue::dtype() const {
  const std::string word = type_word(text);
  if (is_among(word, "half f16")) return Dtype::fp16;
  if (is_among(word, "float f32")) return Dtype::fp32;
  for (const Dtype type : kWideDtypes.members()) {
    if (word == name_of(type) || word == format_of(type).library_name) return type;
  }
  refuse("one of " + kWideDtypes.text());
}

std::optional<Storage> OptionValue::fp8() const {
  std::string word = type_word(text);
  if (is_among(word.substr(0, word.find('_')), "fp8 float8 f8")) word.erase(0, word.find('_') + 1);
  if (is_among(word, "fp8 float8 e4m3fn")) return Storage::of(Dtype::e4m3);
  const Storage named = storage_named(&StorageType::name, word);
  if (named.may_be_fp8() && !named.is_integer()) return named;
  return std::nullopt;
}

}  // namespace attnfuzz::recording
