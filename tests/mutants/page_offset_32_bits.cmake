# The offset of a page of V wraps at 2^32 elements.
replace(src/tiles.hpp "page * args.v.page_stride" "static_cast<uint32_t>(page * args.v.page_stride)")
