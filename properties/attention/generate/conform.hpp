#pragma once

#include "problem/attention/contract.hpp"

namespace attnfuzz::attention {

/// Makes a call obey the contract. It removes the features that the contract lacks, adds those under
/// "always", and applies the rules for lengths and for pairs of features.
void conform(Call& call, const Contract& contract);

/// Applies only the rules for lengths, to a call without pages. Requests that must be alike copy the longest.
/// The cost of a call with q_len == kv_len grows with the square, so rows are added only up to
/// `longest_square`.
void conform_lengths(Call& call, const Contract& contract, int longest_square = 4200);

/// Applies only the rules for multiples, mostly by rounding up.
void round_to_multiples(Call& call, const Contract& contract);

/// Applies only the rules for pairs of features.
void conform_pairs(Call& call, const Contract& contract);

/// Padding can take a large call past the limits of a case, or to far offsets that the contract lacks.
void drop_oversized_layouts(Call& call, const Contract& contract);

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
