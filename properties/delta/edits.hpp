// Changes to a call of the delta rule that keep it valid. Generators, probing and the shrinker share them.
#pragma once

#include "problem/delta/contract.hpp"

namespace attnfuzz::delta {

/// A small call with only the features that the contract demands.
Call plain_call(const Contract& contract);

/// Also adds whatever the feature needs. The call may still lack the feature if the contract's sizes forbid
/// it.
void add_feature(Call& call, Feature feature, const Contract& contract);
void drop_feature(Call& call, Feature feature);

/// Drops one feature of each set that the contract keeps apart. `turn` decides which.
void keep_apart(Model& model, const Contract& contract, std::uint64_t turn);

/// Gives the call sequences of these lengths. In a pool they get slots in descending order.
void set_lengths(Call& call, const std::vector<int>& lengths, const Contract& contract);
/// Keeps the first `count` sequences, or adds copies of the last.
void set_count(Call& call, int count);
/// Gives each sequence new slots, in descending order. The first slot is 1.
void renumber_slots(Call& call);
/// The number of slots that span `offset` elements. For a state of one or two elements it is fewer, because
/// a slot's number must fit 32 bits.
int slots_to_reach(const Call& call, std::int64_t offset);
/// Moves all slots alike, so that the largest becomes `largest`.
void move_slots(Call& call, int largest);
/// Pads the tensor's rows so that they are aligned, and then by `steps` alignments more.
void pad_rows(Call& call, Tensor tensor, int steps, const Contract& contract);

/// The longest sequence that a call of this kind can have.
int longest_allowed(const Call& call, const Contract& contract);

}  // namespace attnfuzz::delta
