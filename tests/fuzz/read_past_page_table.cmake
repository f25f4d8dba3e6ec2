# The page of the next key is fetched ahead, even after the last key. No result changes.
replace(src/tiles.hpp "token = key % table.page_size;" "token = key % table.page_size;
    const volatile std::int32_t* row = table.data + tile.request * table.request_stride;
    [[maybe_unused]] const std::int32_t next = row[(key + 1) / table.page_size * table.entry_stride];")
