# The temperature follows kv_len rather than the position of the row.
replace(src/scores.hpp "temperature_at(args, position))" "temperature_at(args, kv_len))")
