#pragma once

#include "properties/case_source.hpp"
#include "tests/support/attention.hpp"

namespace attnfuzz::attention {

inline Case case_at(const CaseSource& source, std::int64_t index) { return source.at(index).c.as<Case>(); }

/// Allows every type, size and stride and the common options, but no mask and nothing that is special to
/// serving.
inline Contract general_contract() {
  return contract_from(R"({
      "dtypes": ["fp16", "bf16", "fp32"], "head_dims": {"max": 256}, "page_sizes": {},
      "features": ["causal", "top_left", "window", "right_window", "scale", "softcap", "temperature",
                   "alibi_per_request", "sinks", "gqa", "lse", "v_head_size", "packed", "paged", "splits", "graph",
                   "broadcast_kv", "expired_pages"],
      "alignment": 1, "strided_columns": true, "strided_lse": true, "strided_table": true,
      "nonpositive_scale": true, "any_unused_memory": true, "any_table_padding": true})");
}

/// Claims every feature that the form allows. Only the dense forms can have an explicit mask.
inline Contract widest_contract(Form form = Form::thd) {
  using enum Feature;
  Contract contract = general_contract();
  contract.features = contract.features | Features{append, chunk,   tree, descale,      descale_per_head,
                                                   fp8_kv, fp8_qkv, mla,  mla_absorbed, cache_layout};
  contract.cache_layouts = EnumSet<CacheLayout>::where([](CacheLayout) { return true; });
  contract.form = form;
  if (form != Form::thd) {
    contract.features = contract.features | Features{bool_mask, additive_mask, broadcast_mask};
    contract.mask_dtypes = kWideDtypes;
  }
  return contract_from(contract_text(contract));
}

inline Contract dense_contract() {
  return contract_from(R"({
      "dtypes": ["fp16", "bf16"], "head_dims": [32, 64, 128], "form": "bhsd", "mask_dtypes": ["fp32"],
      "features": ["causal", "top_left", "scale", "gqa", "bool_mask", "additive_mask", "broadcast_mask"]})");
}

}  // namespace attnfuzz::attention
