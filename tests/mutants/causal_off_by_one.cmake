# Under a causal mask each row also sees the next key.
replace(src/scores.hpp "args.causal ? 0 : args.window_right" "args.causal ? 1 : args.window_right")
