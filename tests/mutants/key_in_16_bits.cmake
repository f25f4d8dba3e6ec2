# The index of a key wraps at 2^16.
replace(src/plain.cu "locate_key(args, tile, key)" "locate_key(args, tile, static_cast<std::uint16_t>(key))")
