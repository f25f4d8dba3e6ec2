#include "recording/attention/metadata.hpp"

#include <fmt/format.h>

namespace attnfuzz::recording {

std::vector<Entry> metadata_of(const Semantics& semantics) {
  const Options& options = semantics.options;
  const Conventions& conventions = semantics.conventions;
  std::vector<Entry> entries;
  const auto put = [&](bool needed, const char* key, const auto& value) {
    if (needed) entries.push_back({key, fmt::format("{}", value)});
  };
  for_each_option([&]<class T, class Slot>(const Option<T, Slot>& option) {
    const T& value = options.*option.member;
    if constexpr (std::is_integral_v<T>) {
      put(std::is_same_v<T, bool> || option.is_on(options), option.exported_as, value);
    } else if constexpr (NamedEnum<T>) {
      put(option.is_on(options), option.exported_as, name_of(value));
    } else if constexpr (!Option<T, Slot>::kIsPerHead) {
      // All digits are written, since an fp32 number's shortest form is another number in fp64.
      put(option.is_on(options), option.exported_as, double{std::optional<float>(value).value_or(0)});
    }
  });
  put(conventions.lse_base != LseBase::e, "lse_base", name_of(conventions.lse_base));
  put(conventions.empty_lse != EmptyLse::minus_infinity, "empty_lse", name_of(conventions.empty_lse));
  put(conventions.alibi_shift != AlibiShift::none, "alibi_shift", name_of(conventions.alibi_shift));
  put(!conventions.sinks_in_lse, "sinks_in_lse", false);
  put(!semantics.arithmetic.steps.empty(), "arithmetic", semantics.arithmetic.steps.text());
  put(semantics.arithmetic.steps.has(Step::narrow_partials), "keys_per_partial",
      semantics.arithmetic.keys_per_partial);
  return entries;
}

}  // namespace attnfuzz::recording
