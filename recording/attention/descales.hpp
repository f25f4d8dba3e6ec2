// The factors by which a kernel multiplies its FP8 Q, K and V.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "recording/settings.hpp"

namespace attnfuzz::recording {

struct DescaleTable {
  std::vector<float> values;  ///< None if all are 1.
  std::size_t row_size = 0;   ///< Of each request's own; 0 if all have the same.

  std::span<const float> of(std::size_t request) const {
    return row_size == 0 ? values : std::span(values).subspan(request * row_size, row_size);
  }
};

/// Whether two spellings, of which one may repeat what the other says once, give the same fp32 numbers.
bool are_same_descales(const OptionValue& a, const OptionValue& b);

/// Throws an Error for a shape or a number that the oracle does not take.
DescaleTable descale_table(const OptionValue& given, std::int64_t requests, std::int64_t kv_heads);

/// For the descale of a tensor that is not FP8, which some libraries apply and others ignore. Throws an Error
/// unless it is known to have no effect.
void dismiss_descale(const OptionValue& given, const std::string& tensor, const char* type_flag,
                     Notes& notes);

}  // namespace attnfuzz::recording
