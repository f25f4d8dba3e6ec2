// Turns the generated cases of any operation on tensors into recordings that lack only their outputs.
#pragma once

#include "harness/memory/guarded_tensors.hpp"
#include "problem/contract.hpp"
#include "recording/io/array.hpp"

namespace attnfuzz::driver {

/// These features are about memory placement or how the kernel is launched, which a file cannot hold.
inline constexpr Features kNotExportable{Feature::strides,      Feature::fused_kv, Feature::broadcast_kv,
                                         Feature::far_offsets,  Feature::stream,   Feature::graph,
                                         Feature::splits,       Feature::append,   Feature::empty_batch,
                                         Feature::spare_tokens, Feature::seqused_q};

struct Exported {
  recording::Archive archive;
  std::string values;  ///< The case in a few words, for the manifest.
};

struct Exporter {
  Contract contract;  ///< The contract that the cases satisfy.
  std::string instructions;
  std::function<Exported()> next;
};

/// Returns a contiguous copy of what the tensor holds before the call.
recording::Array array_of(const PlacedTensor& tensor);
/// Returns contiguous copies of the first call's inputs, with `dtype` and `out_dtype` as metadata.
recording::Archive placed_inputs(const Case& c, const Contract& contract);

Exporter exporter_for(const Contract& contract, std::uint64_t seed);

}  // namespace attnfuzz::driver

namespace attnfuzz::attention {
/// Attention draws its own cases, and writes them in the forms that libraries take.
driver::Exporter own_exporter(Contract contract, std::uint64_t seed);
}  // namespace attnfuzz::attention

namespace attnfuzz::delta {
/// It adds the options of each call, and a pool as it is before the call.
driver::Exporter own_exporter(Contract contract, std::uint64_t seed);
}  // namespace attnfuzz::delta

namespace attnfuzz::backward {
/// It adds a dO to the calls that attention exports.
driver::Exporter own_exporter(Contract contract, std::uint64_t seed);
}  // namespace attnfuzz::backward
