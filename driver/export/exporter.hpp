// Turns generated cases into recordings that lack only their outputs. This works for any operation on
// tensors.
#pragma once

#include "problem/contract.hpp"
#include "recording/io/array.hpp"

namespace attnfuzz::driver {

/// A file holds values, but not where they lie or how the kernel is called.
inline constexpr Features kOfMemory{Feature::strides,     Feature::fused_kv, Feature::broadcast_kv,
                                    Feature::far_offsets, Feature::stream,   Feature::graph,
                                    Feature::splits,      Feature::append,   Feature::empty_batch};

struct Exported {
  recording::Archive archive;
  std::string values;  ///< The case in a few words, for the manifest.
};

struct Exporter {
  Contract contract;  ///< The contract that the cases keep to.
  std::string instructions;
  std::function<Exported()> next;
};

/// Each input of the case's first call, as the subject would get it, but without gaps.
recording::Archive placed_inputs(const Case& c, const Contract& contract);

Exporter exporter_for(const Contract& contract, std::uint64_t seed);

}  // namespace attnfuzz::driver

namespace attnfuzz::attention {
/// Attention draws its own cases, and writes them in the forms that libraries take.
driver::Exporter own_exporter(Contract contract, std::uint64_t seed);
}  // namespace attnfuzz::attention
