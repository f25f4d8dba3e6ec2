#pragma once

#include "problem/attention/call.hpp"
#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// Removes what the contract lacks, adds what it always needs, and keeps its rules for lengths and for pairs
/// of features.
void conform(Call& call, const Contract& contract);

/// Only the rules for lengths, for a call that has no pages yet. Requests that must be alike become like the
/// longest.
void conform_lengths(Call& call, const Contract& contract);

/// Only the rules for pairs of features.
void conform_pairs(Call& call, const Contract& contract);

/// Also brings head sizes that only the feature allowed back into the contract.
void remove_feature(Case& c, Feature feature, const Contract& contract);

/// Whether the subject takes FP8 K and V only with an FP8 Q.
bool needs_fp8_q(const Contract& contract);

// These give a call's heads the two shapes of MLA.
void make_mla(Call& call);
void make_absorbed(const Contract& contract, Call& call);

/// Those of the contract that the call can have.
std::vector<CacheLayout> cache_layouts_for(const Contract& contract, const Call& call);

}  // namespace attnfuzz::attention
