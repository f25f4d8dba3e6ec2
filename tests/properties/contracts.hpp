#pragma once

#include "problem/contract.hpp"

namespace attnfuzz {

inline Contract widest_contract() {
  return parse_contract(R"({
      "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 256}, "page_sizes": {},
      "features": ["causal", "top_left", "window", "right_window", "scale", "softcap", "temperature",
                   "alibi_per_request", "sinks", "gqa", "lse", "v_head_size", "packed", "paged", "splits", "graph",
                   "broadcast_kv", "expired_pages"],
      "alignment": 1, "strided_columns": true, "strided_lse": true, "strided_table": true,
      "nonpositive_scale": true, "any_unused_memory": true, "any_table_padding": true})");
}

inline Contract dense_contract() {
  return parse_contract(R"({
      "dtypes": ["fp16", "bf16"], "head_dims": [32, 64, 128], "form": "bhsd", "mask_dtypes": ["fp32"],
      "features": ["causal", "top_left", "scale", "gqa", "bool_mask", "additive_mask", "broadcast_mask"]})");
}

}  // namespace attnfuzz
