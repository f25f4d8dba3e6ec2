# The heads of Q are taken to follow each other without a gap.
replace(src/plain.cu
  "offset_of(args.q, shared.rows[row].token, shared.rows[row].head)"
  "shared.rows[row].token * args.q.token_stride + shared.rows[row].head * args.qk_size")
