// Exports calls of the delta rule, with their options under the names that `judge` reads.
#include <fmt/format.h>

#include "driver/export/exporter.hpp"
#include "harness/runner.hpp"
#include "properties/case_source.hpp"
#include "support/error.hpp"

namespace attnfuzz::delta {
namespace {

constexpr std::int64_t kMostExportedWork = std::int64_t{1} << 26;

constexpr const char* kDeltaInstructions = R"(| Tensor | Shape | Use |
|---|---|---|
| `q`, `k` | [B, T, H, K] | input |
| `v` | [B, T, HV, V] | input |
| `g` | [B, T, HV], or [B, T, HV, K] | input |
| `beta` | [B, T, HV] | input |
| `cu_seqlens` | [N + 1] | input, if the sequences are packed |
| `initial_state` | [N, HV, K, V], or [N, HV, V, K] if the option `v_first` is true | input, if present |
| `state_indices` | [N] or [N, W] | input, if `initial_state` is a pool of slots |
| `num_accepted`, `has_initial_state` | [N] | input, if present |
| `a_log`, `dt_bias` | [HV], and [HV] or [HV * K] | input, unless the option `gate_activation` is `log` |
| `out` | [B, T, HV, V] | output |
| `final_state` | like `initial_state` | output, if the option `output_final_state` is true |

Save the final state as `case-N.final_state.npy`. For a pool, save the whole pool after the call. The other
options are `scale`, `lower_bound`, `l2norm`, `beta_sigmoid`, `negative_eigenvalues`, `null_slot` and
`state_dtype`. An entry of `state_indices` that is -1 or `null_slot` names no slot.
)";

recording::Archive archive_of_call(const Call& call, const Contract& contract, bool states_algorithm) {
  const Case c{{call}};
  recording::Archive archive = driver::placed_inputs(c, contract);
  const auto add = [&](const char* key, const auto& value) {
    archive.metadata.push_back({key, fmt::format("{}", value)});
  };
  const Rule& rule = call.model.rule;
  add("scale", rule.scale_for(call.model.heads));
  add("gate_activation", name_of(rule.gate));
  if (rule.gate == Gate::bounded) add("lower_bound", rule.lower_bound);
  add("l2norm", rule.l2norm);
  add("beta_sigmoid", rule.beta_sigmoid);
  add("negative_eigenvalues", rule.negative_eigenvalues);
  add("v_first", call.model.v_first);
  add("output_final_state", call.final_state);
  add("state_dtype", name_of(call.model.state_dtype()));
  if (states_algorithm) add("algorithm", name_of(contract.rounding.algorithm));
  add("chunk_size", fmt::format("{}", fmt::join(contract.rounding.chunk_sizes, ",")));
  if (contract.rounding.narrow_norm) add("narrow_norm", true);
  if (call.values.decay < 0) add("growing_state", true);
  if (!call.pool) return archive;
  add("null_slot", contract.null_slot);
  rehearse(c, contract, [&](const GuardedTensors& tensors) {
    archive.arrays.emplace_back(driver::array_of(tensors["final_state"])).name = "initial_state";
  });
  return archive;
}

}  // namespace

driver::Exporter own_exporter(Contract contract, std::uint64_t seed) {
  const bool states_algorithm = !contract.unstated.has(Probed::algorithm);
  if (contract.unstated.has(Probed::head_dims)) contract.head_dims.listed = {64, 128};
  contract.features = contract.features - driver::kNotExportable - Features{Feature::padded_slots};
  contract.unstated = contract.unstated & EnumSet{Probed::algorithm};
  auto next = [contract, states_algorithm, source = CaseSource(contract, seed), index = 0]() mutable {
    constexpr int kTries = 1000;
    for (int attempt = 0; attempt < kTries; ++attempt) {
      const Call call = source.at(index++).c.as<Case>().calls.back();
      if (work_of(call) > std::min(contract.max_work, kMostExportedWork)) continue;
      return driver::Exported{archive_of_call(call, contract, states_algorithm),
                              describe(Case{{call}}).front()};
    }
    throw Error("the contract leaves no case that is small enough; see its max_work");
  };
  return {contract, kDeltaInstructions, next};
}

}  // namespace attnfuzz::delta
