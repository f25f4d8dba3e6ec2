attnfuzz_add_layer(recording attnfuzz_oracle ZLIB::ZLIB)
