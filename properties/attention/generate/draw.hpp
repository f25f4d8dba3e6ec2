// Generators of calls. Each stays inside the contract, favours edge cases, and combines features freely.
#pragma once

#include "problem/attention/contract.hpp"
#include "properties/choices.hpp"

namespace attnfuzz::attention {

/// Draws mostly small and sometimes medium, but never above `largest`. Large calls get separate turns.
Size draw_size(Choices& choices, Size largest);

/// Draws a whole call that is valid and inside the contract.
Call draw_call(Choices& choices, const Contract& contract, Size size);

/// Draws the size too, so the call is at most medium.
Call draw_small_call(Choices& choices, const Contract& contract, Size largest);

/// Draws a call for a slow device. It has one request and one or two heads, so that the contract's max_work
/// is spent on length. Some calls take up to kThinAllowance times that much.
Call draw_thin_call(Choices& choices, const Contract& contract);

// These are the steps of draw_call(), in order. Properties use them to redraw one part of a call.

/// Draws the type, the heads, the page size and the requests.
void draw_shape(Choices& choices, const Contract& contract, Size size, Call& call);
void draw_fp8(Choices& choices, const Contract& contract, Call& call);
void draw_mla(Choices& choices, const Contract& contract, Call& call);
/// Sometimes gives an absorbed MLA call as many heads as a real model has, with fewer rows to pay for them.
void draw_many_absorbed_heads(Choices& choices, const Contract& contract, Call& call);
void draw_all_but_shape(Choices& choices, const Contract& contract, Call& call);
/// Draws only the requests, for the heads that the call has. The size must not be large.
void draw_requests(Choices& choices, const Contract& contract, Size size, Call& call);
/// Draws new lengths for the requests that the call has. The size must not be large.
void draw_lengths(Choices& choices, const Contract& contract, Size size, Call& call);
void draw_options(Choices& choices, const Contract& contract, Call& call);
void draw_descales(Choices& choices, const Contract& contract, Call& call);
/// Draws new slopes and sinks, if the call has them.
void draw_per_head(Choices& choices, Call& call);
/// Draws whether there is a tree or an explicit mask, then its type and shape, and then its entries.
void draw_mask(Choices& choices, const Contract& contract, Call& call);
void draw_mask_entries(Choices& choices, const Contract& contract, Call& call);
void drop_a_huge_mask(Call& call);
void draw_values(Choices& choices, Call& call);
/// Chooses between paged and packed, and draws the page size but no page ids.
void draw_paging(Choices& choices, const Contract& contract, Call& call);
/// Draws the page ids and the pool size of a paged call. Pages of a common prefix may be shared.
void draw_pages(Choices& choices, const Contract& contract, Call& call);
void draw_cache_layout(Choices& choices, const Contract& contract, Call& call);
/// Draws the layouts, the table's padding, the filler of unused memory and the guarded side.
void draw_layouts(Choices& choices, const Contract& contract, Call& call);
/// Pads the rows of a strided mask to the contract's alignment. Their length changes with the KV length.
void align_mask(const Contract& contract, Call& call);
/// Moves part of a small call to offsets around 2^31 or 2^32 elements, if it can.
void draw_far_offsets(Choices& choices, const Contract& contract, Call& call);
int draw_splits(Choices& choices, const Contract& contract, const Call& call);

/// Draws a length from 1 to `max` that is often small, or next to a multiple of a tile or page size.
int draw_length(Choices& choices, const Call& call, int max);

}  // namespace attnfuzz::attention
