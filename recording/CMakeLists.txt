attnfuzz_add_layer(recording attnfuzz_oracle libzip::zip ZLIB::ZLIB)
# A few loops here visit every element of a dump, and -Og would not inline their bodies.
attnfuzz_optimise_less(attnfuzz_recording -O1)
