// Generators of calls. Each stays inside the contract, favours edge cases, and combines features freely.
#pragma once

#include "problem/attention/contract.hpp"
#include "problem/attention/shapes.hpp"
#include "properties/choices.hpp"

namespace attnfuzz::attention {

/// A generated mask broadcasts to at most this many entries.
inline constexpr std::int64_t kMostMaskEntries = 1 << 24;

/// Draws mostly small and sometimes medium, but never above `largest`.
Size draw_size(Choices& choices, Size largest);

/// Draws a whole call that is valid and inside the contract.
Call draw_call(Choices& choices, const Contract& contract, Size size);

/// Draws the size too, so the call is at most medium.
Call draw_small_call(Choices& choices, const Contract& contract, Size largest);

/// Draws a call for a slow device. It has one request and one or two heads, so that the contract's max_work
/// is spent on length. Some calls take up to kThinAllowance times that much.
Call draw_thin_call(Choices& choices, const Contract& contract);

// These are the steps of draw_call(), in order. Properties use them to redraw one part of a call.

/// Draws the type, the heads and the page size.
void draw_configuration(Choices& choices, const Contract& contract, Call& call);
/// Draws those, and then the requests.
void draw_shape(Choices& choices, const Contract& contract, Size size, Call& call);
void draw_fp8(Choices& choices, const Contract& contract, Call& call);
void draw_mla(Choices& choices, const Contract& contract, Call& call);
/// Sometimes gives an absorbed MLA call as many heads as a real model has, with fewer rows to pay for them.
void draw_many_absorbed_heads(Choices& choices, const Contract& contract, Call& call);
void draw_all_but_shape(Choices& choices, const Contract& contract, Call& call);
void draw_after_options(Choices& for_strides, Choices& choices, const Contract& contract, Call& call);
/// Draws only the requests, for the heads that the call has.
void draw_requests(Choices& choices, const Contract& contract, Size size, Call& call);
/// Draws new lengths for the requests that the call has.
void draw_lengths(Choices& choices, const Contract& contract, Size size, Call& call);
/// Windows and chunks suit a call whose longest length is `for_length`, or else the call's own.
void draw_options(Choices& choices, const Contract& contract, Call& call, std::optional<int> for_length = {});
void draw_descales(Choices& choices, const Contract& contract, Call& call);
/// Draws new slopes and sinks, if the call has them.
void draw_per_head(Choices& choices, Call& call);
/// Draws whether there is a tree or an explicit mask, then its type and shape, and then its entries.
void draw_mask(Choices& choices, const Contract& contract, Call& call);
void draw_mask_entries(Choices& choices, const Contract& contract, Call& call);
void drop_a_huge_mask(Call& call);
/// Rounds down to a power of two, within the range that keeps Q finite and normal in fp16.
float gain_near(double wanted);
/// The factor from a stored dot product to its score, taking a scale of 0 as the default one.
double score_scale_of(const Call& call);
void draw_values(Choices& choices, Call& call);
/// Values under which a wrong weight, a lost key or a misplaced one stands out. The list has the same length
/// and order for every call, with the most widely useful first.
std::vector<Values> revealing_values(const Call& call);
/// The index of those that have equal scores, and show the weight of each of the last keys.
inline constexpr std::size_t kProbesAtTheEnd = 3;
/// Chooses between paged and packed, and draws the page size but no page ids.
void draw_paging(Choices& choices, const Contract& contract, Call& call);
/// Draws the page ids and the pool size of a paged call. Pages of a common prefix may be shared.
void draw_pages(Choices& choices, const Contract& contract, Call& call);
void draw_cache_layout(Choices& choices, const Contract& contract, Call& call);
/// Draws an order of the axes, padding and an offset. Rows are aligned only if the head size is.
Layout draw_layout(Choices& choices, const Contract& contract, const Call& call, Tensor tensor);
/// Draws the layouts, the table's padding, the filler of unused memory and the guarded side.
void draw_layouts(Choices& choices, const Contract& contract, Call& call);
/// `for_strides` decides the tensors' strides and offsets, on which a compiler may specialise.
void draw_layouts(Choices& for_strides, Choices& choices, const Contract& contract, Call& call);
/// Pads the rows of a strided mask to the contract's alignment. Their length changes with the KV length.
void align_mask(const Contract& contract, Call& call);
/// Moves part of a small call to offsets around 2^31 or 2^32 elements, if it can.
void draw_far_offsets(Choices& choices, const Contract& contract, Call& call);
/// Makes the axis the tensor's outermost, with at least this stride.
void stretch_axis(const Contract& contract, Tensor tensor, Axis axis, std::int64_t stride, Call& call);
/// Shifts some of the page ids up by at least `shift` less the size of the pool, and enlarges the pool to
/// match.
void shift_pages(Choices& choices, std::int64_t shift, Call& call);
int draw_splits(Choices& choices, const Contract& contract, const Call& call);

/// Sets the numbers of heads, as far as the contract allows.
void set_heads(const Contract& contract, int kv, int group, Heads& heads);
/// Makes this many requests, as far as the contract allows, each with a sequence of its own.
void set_batch(const Contract& contract, int batch, Call& call);
/// Cuts the lengths to the contract's limits, and applies its rules for them.
void apply_limits(const Contract& contract, Call& call);
/// Gives each request a random phase of serving, with at most these lengths.
void draw_mixed_lengths(Choices& choices, int rows, int keys, Call& call);
/// Gives most requests a prefix in common with the first.
void draw_prefixes(Choices& choices, Call& call);

/// Draws a length from 1 to `max` that is often small, or next to a multiple of a tile or page size.
int draw_length(Choices& choices, const Call& call, int max);

}  // namespace attnfuzz::attention
