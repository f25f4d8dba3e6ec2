#pragma once

#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// Makes a call obey the contract. It removes the features that the contract lacks, adds those under
/// "always", and applies the rules for lengths and for pairs of features.
void conform(Call& call, const Contract& contract);

/// Applies only the rules for lengths, to a call without pages. Requests that must be alike copy the longest.
void conform_lengths(Call& call, const Contract& contract);

/// Applies only the rules for pairs of features.
void conform_pairs(Call& call, const Contract& contract);

/// Removes the feature, and also replaces head sizes that the contract allows only with it.
void remove_feature(Case& c, Feature feature, const Contract& contract);

/// Whether the subject takes FP8 K and V only with an FP8 Q.
bool needs_fp8_q(const Contract& contract);

// These give a call's heads the two shapes of MLA.
void make_mla(Call& call);
void make_absorbed(const Contract& contract, Call& call);

/// The contract's cache layouts that this call can have.
std::vector<CacheLayout> cache_layouts_for(const Contract& contract, const Call& call);

}  // namespace attnfuzz::attention
