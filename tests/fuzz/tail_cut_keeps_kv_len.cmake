# A request whose tail goes to the next micro-batch keeps all its keys.
replace(planner/slice.cpp "kv_lens_[i] - tail_cut" "kv_lens_[i]")
