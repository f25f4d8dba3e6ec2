// Reads the factors by which a kernel multiplies its FP8 Q, K and V.
#include <algorithm>

#include "problem/attention/validate.hpp"
#include "recording/attention/input_types.hpp"

namespace attnfuzz::recording {
namespace {

bool all_equal(const std::vector<float>& values, float wanted) {
  return std::ranges::count(values, wanted) == std::ssize(values);
}

DescaleTable descale_table(const OptionValue& stated, std::int64_t requests, std::int64_t kv_heads) {
  std::vector<float> values = stated.descales();
  if (all_equal(values, 1)) return {};
  if (stated.array && stated.array->storage.is_integer() && stated.array->storage.bytes <= 2)
    throw Error(stated.origin + " holds the raw bits of an unknown type; save it as fp32");
  for (const float value : values) {
    if (!(value >= 1 / limits::kDescale && value <= limits::kDescale))
      reject("{} has {}, but a descale must be from 2^-20 to 2^20", stated.origin, value);
  }
  const std::int64_t count = std::ssize(values);
  Shape shape = stated.array ? stated.array->shape : Shape{count};
  const std::string title = stated.origin + " " + shape_text(shape);
  if (count == 1 || shape.size() == 1)
    shape = count == requests * kv_heads ? Shape{requests, kv_heads} : Shape{1, count};
  if (shape.size() != 2 || (shape[0] != 1 && shape[0] != requests) ||
      (shape[1] != 1 && shape[1] != kv_heads)) {
    reject(
        "{0} must be one number, one for each KV head [{1}], or one for each request and KV head [{2}, {1}]; "
        "the oracle has no descales for query heads, tokens or blocks",
        title, kv_heads, requests);
  }
  return {std::move(values), shape[0] == 1 ? 0 : static_cast<std::size_t>(shape[1])};
}

/// Checks a descale that is stated for a tensor that is not FP8. Some libraries apply it and others ignore
/// it, so this throws an Error unless it is known to have no effect.
void dismiss_descale(const OptionValue& stated, const std::string& tensor, const char* type_flag,
                     Notes& notes) {
  // The kernels that use these names apply them only to FP8 tensors.
  if (is_spelled(stated.origin, "descale_q descale_k descale_v kv_scale"))
    return add_note(notes, "{} is not used, since {} is not FP8", stated.origin, tensor);
  if (all_equal(stated.descales(), 1)) return;
  reject(
      "has {0}, but {1} is not FP8, and libraries differ on whether a descale applies then. If {1} holds "
      "widened FP8, give {2}; if {0} had no effect, {3} {0}",
      stated.origin, tensor, type_choices(type_flag, kFp8Dtypes),
      stated.is_flag() ? "leave out" : "give --ignore");
}

/// Only some scaled formats have a factor for the whole tensor. `index` is 1 for K and 2 for V.
void settle_scaled_descale(std::size_t index, const std::optional<OptionValue>& stated, Arrangement& call) {
  const ScaledFormat& format = call.scaled.front().rows().format();
  if (!format.has_descale && stated && !call.descales.at(index).values.empty()) {
    reject("has {0}, but {1} has no factor besides its scales; if {0} had no effect, {2} {0}", stated->origin,
           text_of(format), stated->is_flag() ? "leave out" : "give --ignore");
  }
  if (!format.has_descale || stated) return;
  const bool is_of_k = index == 2 && call.v_in_k;
  if (is_of_k) call.descales[2] = call.descales[1];
  add_note(call.notes, "the global scale of {} is not stated, so it is taken as {} ({})",
           index == 1 ? "K" : "V", is_of_k ? "K's" : "1", flag_of(kDescaleNames.at(index)));
}

}  // namespace

void add_descales(const Settings& settings, Arrangement& call) {
  for (std::size_t i = 0; i < call.descales.size(); ++i) {
    const std::optional<OptionValue>& stated = settings.descales.at(i);
    const bool is_stated_fp8 = settings.q_fp8 || (i > 0 && settings.kv_fp8);
    if (stated && (is_stated_fp8 || call.operand(i).storage.may_be_fp8()))
      call.descales.at(i) = descale_table(*stated, std::ssize(call.lengths.q), call.k.head.size);
  }
}

void settle_descales(const InputTypes& types, const Settings& settings, Arrangement& call) {
  for (std::size_t i = 0; i < call.descales.size(); ++i) {
    const std::optional<OptionValue>& stated = settings.descales.at(i);
    if (i > 0 && !call.scaled.empty()) {
      settle_scaled_descale(i, stated, call);
      continue;
    }
    if (!stated || is_fp8(std::array{types.q, types.k, types.v}.at(i))) continue;
    dismiss_descale(*stated, call.operand(i).name, i == 0 ? "--dtype" : "--kv-dtype", call.notes);
    call.descales.at(i) = {};
  }
  if (is_fp8(types.k) && !settings.descales[1])
    add_note(call.notes, "K's descale is not stated, so it is taken as 1 (--k-descale)");
  if (is_fp8(types.v) && !settings.descales[2]) {
    if (call.v_in_k) call.descales[2] = call.descales[1];
    add_note(call.notes, "V's descale is not stated, so it is taken as {} (--v-descale)",
             call.v_in_k ? "K's" : "1");
  }
  // An fnuz type's exponent has a bias that is larger by one, so the same bits mean half as much.
  for (std::size_t i = 0; settings.fnuz && i < call.descales.size(); ++i) {
    if (!is_unnamed_fp8(call.operand(i), settings)) continue;
    std::vector<float>& values = call.descales.at(i).values;
    if (values.empty()) values = {1};
    for (float& value : values) value /= 2;
  }
}

}  // namespace attnfuzz::recording
