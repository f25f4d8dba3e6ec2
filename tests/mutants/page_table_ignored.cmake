# A key is looked for on the page of its own number.
replace(src/tiles.hpp
  "table.data[tile.request * table.request_stride + key / table.page_size * table.entry_stride]"
  "key / table.page_size")
