// Exports attention's calls with a dO, and for a backward kernel alone, with the output and log-sum-exp too.
#include "driver/attention/export.hpp"

#include <fmt/format.h>

#include "properties/backward/draw.hpp"
#include "properties/backward/operation.hpp"
#include "properties/case_gen.hpp"
#include "recording/backward/gradient_arrays.hpp"

namespace attnfuzz::backward {
namespace {

/// A file can hold neither strides nor a second run.
constexpr Features kGradientsNotExportable{Feature::strided_dout, Feature::broadcast_dout,
                                           Feature::strided_gradients, Feature::deterministic};

constexpr const char* kGradientInstructions = R"(
## The gradients

{}

| Tensor | Shape | Use |
|---|---|---|
| `dout` | That of `out` | input |
| `dlse` (optional) | That of `lse` | input |
| `dq`, `dk`, `dv` | Those of `q`, `k` and `v` | output |
| `dsinks`, `dmask` (optional) | Those of `sinks` and `attn_mask` | output |

The option `to_judge` lists the tensors that your kernel must return for a case. Save each one as in
`case-N.dq.npy`, or all of them in `case-N.grads.npz`. The gradients of padding are not judged.
)";

constexpr const char* kBothPasses = "Run the forward pass, and then the backward pass with `dout`.";
constexpr const char* kBackwardAlone =
    "Run only the backward pass. Each case has the `out` and `lse` that an ideal forward pass would have "
    "saved,\n"
    "so they are inputs here.";

Contract exportable(Contract contract) {
  attention::Contract forward = attention::completed(forward_of(contract));
  forward.features = forward.features - kOnlyForward;
  set_forward(contract, forward);
  contract.unstated = {};
  contract.features = contract.features - kGradientsNotExportable;
  return contract;
}

/// Returns one directed case for each option of the contract, and for each optional gradient.
std::vector<Pass> plain_cases(const Contract& contract) {
  std::vector<Pass> cases;
  for (const Feature feature : (contract.features & kOnlyInBackward).members())
    cases.push_back(directed_case(contract, feature));
  for (Call& call : attention::plain_calls(forward_of(contract))) cases.push_back({std::move(call)});
  return cases;
}

/// Even cases are random. Odd cases are the `plain` ones first, and then random too.
Pass draw_exported_case(const Contract& contract, std::span<const Pass> plain, std::uint64_t seed,
                        std::int64_t index) {
  if (index % 2 == 1 && index / 2 < std::ssize(plain)) return plain[index / 2];
  // An odd index leaves V's values to chance. The probes of a backward pass are in dO and in the scores.
  Call call = attention::draw_exported(forward_of(contract), {}, seed, 2 * index + 1);
  RandomChoices choices(random_for(seed, 2 * index));
  return draw_gradients(choices, contract, std::move(call));
}

/// The log-sum-exp of a dense call is [batch, heads, rows].
recording::Array with_zeros_in_padded_rows(const recording::Array& array, Call call) {
  if (call.placement.form == Form::thd) return array;
  if (array.rank() == 4) return attention::with_zero_padding(array, call);
  call.placement.form = Form::bhsd;
  return attention::with_zero_padding(array.with_last_axis(1), call).at(3, 0);
}

recording::Archive archive_with_upstream(Pass c, const Contract& contract) {
  recording::Archive archive = attention::archive_of(c.call, forward_of(contract));
  c.call = attention::plainly_placed(c.call);
  c.call.placement.with_lse = true;
  Contract alone = contract;
  alone.with_forward = false;
  const recording::Archive placed = driver::placed_inputs(Case{{c}}, alone);
  for (const recording::Array& array : placed.arrays) {
    if (recording::is_among(array.name, contract.with_forward ? "dout dlse" : "dout dlse out lse"))
      archive.arrays.push_back(with_zeros_in_padded_rows(array, c.call));
  }
  archive.metadata.push_back(
      {recording::kWantedKey,
       fmt::format("{}dq,dk,dv{}{}", contract.with_forward ? "out," : "",
                   c.call.options.sinks.empty() ? "" : ",dsinks", c.with_dmask ? ",dmask" : "")});
  if (c.with_dlse)
    archive.metadata.push_back({"lse_layout", c.call.placement.form == Form::thd ? "ht" : "bhs"});
  return archive;
}

}  // namespace

driver::Exporter own_exporter(Contract contract, std::uint64_t seed) {
  contract = exportable(std::move(contract));
  auto next = [contract, seed, plain = plain_cases(contract), index = 0]() mutable {
    const Pass c = draw_exported_case(contract, plain, seed, index++);
    return driver::Exported{archive_with_upstream(c, contract),
                            fmt::format("{} scores, {} V, {} dO", name_of(c.call.values.scores),
                                        name_of(c.call.values.v), name_of(c.dout.pattern))};
  };
  return {contract,
          attention::instructions_for(forward_of(contract)) +
              fmt::format(kGradientInstructions, contract.with_forward ? kBothPasses : kBackwardAlone),
          next};
}

}  // namespace attnfuzz::backward
