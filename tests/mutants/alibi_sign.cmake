# The ALiBi bias is added rather than taken away.
replace(src/scores.hpp "x[i] -= row.slope" "x[i] += row.slope")
