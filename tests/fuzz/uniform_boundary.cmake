# In uniform mode, the first request of another length still counts as a decode.
replace(planner/split.cpp "q_lens[i] != q_lens[0]) return i;" "q_lens[i] != q_lens[0]) return i + 1;")
