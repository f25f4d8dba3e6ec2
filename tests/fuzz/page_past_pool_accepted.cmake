# The validator takes the id of the first page past the pool.
replace(planner/page_table.cpp "ids[place.index] >= pool" "ids[place.index] > pool")
