// Generators of calls. Each keeps within the contract it is given, draws towards edges, and crosses features
// freely.
#pragma once

#include <cstdint>

#include "problem/attention/call.hpp"
#include "problem/attention/contract.hpp"
#include "properties/choices.hpp"

namespace attnfuzz::attention {

/// Mostly small and sometimes medium; never above `largest`. A run gives large calls turns of their own.
Size draw_size(Choices& choices, Size largest);

/// A whole call, valid and inside the contract.
Call draw_call(Choices& choices, const Contract& contract, Size size);

/// For cases of several calls: draws the size too.
Call draw_small_call(Choices& choices, const Contract& contract, Size largest);

/// For a slow device: one request and one or two heads, so that the contract's max_work goes into length. Now
/// and then the call takes up to kThinAllowance times that much.
Call draw_thin_call(Choices& choices, const Contract& contract);

// The steps of draw_call, in its order, for properties that draw one part of a call again.

/// Type, heads, page size and requests.
void draw_shape(Choices& choices, const Contract& contract, Size size, Call& call);
/// Whether the inputs are FP8, and of which type.
void draw_fp8(Choices& choices, const Contract& contract, Call& call);
/// May give the heads one of the shapes of MLA.
void draw_mla(Choices& choices, const Contract& contract, Call& call);
/// May trade an absorbed call's rows for as many heads as a model has.
void draw_many_absorbed_heads(Choices& choices, const Contract& contract, Call& call);
void draw_all_but_shape(Choices& choices, const Contract& contract, Call& call);
/// Only the requests, for the heads that the call has. Not for Size::large.
void draw_requests(Choices& choices, const Contract& contract, Size size, Call& call);
/// New lengths for the requests that the call has. Not for Size::large.
void draw_lengths(Choices& choices, const Contract& contract, Size size, Call& call);
void draw_options(Choices& choices, const Contract& contract, Call& call);
void draw_descales(Choices& choices, const Contract& contract, Call& call);
/// New slopes and sinks, where the call has them.
void draw_per_head(Choices& choices, Call& call);
/// Whether there is a tree or an explicit mask, its type and shape, and then its entries.
void draw_mask(Choices& choices, const Contract& contract, Call& call);
void draw_mask_entries(Choices& choices, const Contract& contract, Call& call);
void drop_a_huge_mask(Call& call);
void draw_values(Choices& choices, Call& call);
/// Paged or packed, and the page size, without page ids.
void draw_paging(Choices& choices, const Contract& contract, Call& call);
/// Page ids and the size of the pool, for a paged call. Pages of a common prefix may be shared.
void draw_pages(Choices& choices, const Contract& contract, Call& call);
void draw_cache_layout(Choices& choices, const Contract& contract, Call& call);
/// The layouts, the table's padding, and what fills and borders the buffers.
void draw_layouts(Choices& choices, const Contract& contract, Call& call);
/// Pads a mask that has a layout so that its rows, whose length is a request's, are aligned.
void align_mask(const Contract& contract, Call& call);
/// Moves part of a small call to offsets around 2^31 or 2^32 elements, if it can.
void draw_far_offsets(Choices& choices, const Contract& contract, Call& call);
int draw_splits(Choices& choices, const Contract& contract, const Call& call);

/// From 1 to `max`: often small, or next to a multiple of a tile or page size.
int draw_length(Choices& choices, const Call& call, int max);

}  // namespace attnfuzz::attention
