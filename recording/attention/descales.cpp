#include "recording/attention/descales.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "problem/attention/validate.hpp"
#include "support/error.hpp"

namespace attnfuzz::recording {
namespace {

std::vector<float> descales_in(const OptionValue& given) {
  const auto numbers = numbers_in(given.text);
  if (!numbers) given.refuse("one number, or one for each KV head, or for each request and KV head");
  std::vector<float> values;
  for (const double number : *numbers)
    values.push_back(
        static_cast<float>(std::abs(number) > FLT_MAX ? std::copysign(INFINITY, number) : number));
  return values;
}

bool all_equal(const std::vector<float>& values, float wanted) {
  return std::ranges::count(values, wanted) == std::ssize(values);
}

}  // namespace

bool are_same_descales(const OptionValue& a, const OptionValue& b) {
  const std::vector<float> one = descales_in(a);
  const std::vector<float> other = descales_in(b);
  return one == other || (!one.empty() && all_equal(one, one.front()) && all_equal(other, one.front()));
}

DescaleTable descale_table(const OptionValue& given, std::int64_t requests, std::int64_t kv_heads) {
  std::vector<float> values = descales_in(given);
  if (all_equal(values, 1)) return {};
  if (given.array && given.array->storage.is_integer() && given.array->storage.bytes <= 2)
    throw Error(given.origin + " holds raw bits, of a type that cannot be told; save it as fp32");
  for (const float value : values) {
    if (!(value >= 1 / limits::kDescale && value <= limits::kDescale))
      throw Error(fmt::format("{} has {}, but a descale must be from 2^-20 to 2^20", given.origin, value));
  }
  const std::int64_t count = std::ssize(values);
  Shape shape = given.array ? given.array->shape : Shape{count};
  const std::string title = given.origin + " " + shape_text(shape);
  if (count == 1 || shape.size() == 1)
    shape = count == requests * kv_heads ? Shape{requests, kv_heads} : Shape{1, count};
  if (shape.size() != 2 || (shape[0] != 1 && shape[0] != requests) ||
      (shape[1] != 1 && shape[1] != kv_heads)) {
    throw Error(fmt::format(
        "{0} must be one number, one for each KV head [{1}], or one for each request and KV head [{2}, {1}]; "
        "the oracle has no descales for query heads, tokens or blocks",
        title, kv_heads, requests));
  }
  return {std::move(values), shape[0] == 1 ? 0 : static_cast<std::size_t>(shape[1])};
}

void dismiss_descale(const OptionValue& given, const std::string& tensor, const char* type_flag,
                     Notes& notes) {
  // The kernels that have these names read them only for FP8.
  if (is_among(plain_word(given.origin), "descale_q descale_k descale_v kv_scale"))
    return notes.push_back(fmt::format("{} is not used, since {} is not FP8", given.origin, tensor));
  if (all_equal(descales_in(given), 1)) return;
  throw Error(
      fmt::format("has {0}, but {1} is not FP8, and libraries differ on whether it then counts. If {1} holds "
                  "widened FP8, "
                  "give {2} e4m3 or {2} e5m2; if {0} had no effect, {3} {0}",
                  given.origin, tensor, type_flag, given.is_flag() ? "leave out" : "give --ignore"));
}

}  // namespace attnfuzz::recording
