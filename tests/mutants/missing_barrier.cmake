# The softmax does not wait for the scores.
replace(src/plain.cu "    simt::sync_block();\n    if (thread < kRows) softmax_row" "    if (thread < kRows) softmax_row")
