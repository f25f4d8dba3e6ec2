#pragma once

#include "problem/contract.hpp"

namespace attnfuzz {

inline Contract widest_contract() {
  return parse_contract(R"({
      "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 256}, "page_sizes": {},
      "features": ["causal", "top_left", "window", "right_window", "scale", "softcap", "temperature",
                   "alibi_per_request", "sinks", "gqa", "lse", "v_head_size", "packed", "paged", "splits", "graph",
                   "broadcast_kv"],
      "alignment": 1, "strided_columns": true, "strided_lse": true, "strided_table": true,
      "nonpositive_scale": true, "any_unused_memory": true, "any_table_padding": true})");
}

}  // namespace attnfuzz
