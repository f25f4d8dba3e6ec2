# Query head h uses KV head h mod Hkv.
replace(src/tiles.hpp
  "tile.kv_head * call.group + (tile.first_row + row) % call.group"
  "tile.kv_head + (tile.first_row + row) % call.group * call.args.kv_heads")
