// Places the tensors of a call's stages: lists of keys, scales, rotary tables and the rows of a dense cache.
#pragma once

#include "harness/attention/logical.hpp"
#include "harness/attention/stages/scaled_cache.hpp"
#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// Adds the tensors that the group's stages need, once K and V have theirs, and passes them in `arguments`.
void add_stage_tensors(const Contract& contract, CallGroup group, GuardedTensors& tensors,
                       AttnfuzzCall& arguments);

/// Lays out those tensors for one of the group's calls, and the rows of a scaled K and V.
void write_stage_tensors(const Call& call, const Extents& extents, const LogicalInputs& inputs,
                         const GuardedTensors& tensors);

/// The buffer that holds a run of a row of K or V.
Buffer& buffer_of(const GuardedTensors& tensors, Tensor tensor, const ScaledCache::Run& run);

/// Each byte of a scaled cache's unused memory. It is a finite number in every type, or else NaN.
constexpr int scaled_filler(Filler filler) { return filler == Filler::loud ? 0x42 : 0xff; }

}  // namespace attnfuzz::attention
