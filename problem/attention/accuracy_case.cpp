#include "problem/attention/accuracy_case.hpp"

#include <fmt/core.h>

#include <set>

#include "problem/attention/features_used.hpp"
#include "problem/attention/option_features.hpp"
#include "support/error.hpp"

namespace attnfuzz::attention {

void validate_accuracy(const Case& c) {
  if (std::ssize(c.calls) < kAccuracyCalls)
    throw Error(fmt::format("accuracy: needs at least {} calls", kAccuracyCalls));
  constexpr Features kExcluded = (kMathFeatures | Features{Feature::bool_mask, Feature::additive_mask}) -
                                 Features{Feature::causal, Feature::top_left, Feature::gqa};
  std::set<std::uint32_t> seeds;
  for (const Call& call : c.calls) {
    const auto need = [&](bool holds, const std::string& what) {
      if (!holds)
        throw Error(
            fmt::format("calls[{}]: with \"accuracy\", a call must have {}", &call - c.calls.data(), what));
    };
    need(call.dtype != Dtype::fp32, "a 16-bit dtype");
    need((features_used(call) & kExcluded).empty(), "none of " + kExcluded.text());
    need(call.values == Values{.seed = call.values.seed} && seeds.insert(call.values.seed).second,
         "default values with a seed of its own");
    for (const Request& request : call.requests) {
      need(request.kv_len >= kFewestAccuracyKeys && request.kv_len <= kAccuracyKeys &&
               request.q_len <= request.kv_len,
           fmt::format("each kv_len from {} to {}, and no q_len above it", kFewestAccuracyKeys,
                       kAccuracyKeys));
    }
  }
}

bool accuracy_applies(const Contract& contract) {
  const EnumSet<Step> harmless = EnumSet{Step::approx_tanh, Step::tf32, Step::bf16_operands} |
                                 (contract.always.has(Feature::fp8_kv) ? EnumSet<Step>{} : kFp8Steps);
  return harmless.has_all(contract.arithmetic.steps) && contract.max_kv_len >= kFewestAccuracyKeys &&
         (!contract.lengths.has(LengthRule::q_equals_kv) || contract.max_q_len >= kFewestAccuracyKeys) &&
         (contract.dtypes.has(Dtype::fp16) || contract.dtypes.has(Dtype::bf16));
}

}  // namespace attnfuzz::attention
