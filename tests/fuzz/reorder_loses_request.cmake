# The last request that has to move is never put in its new slot.
replace(planner/reorder.cpp "i < movers.size()" "i + 1 < movers.size()")
