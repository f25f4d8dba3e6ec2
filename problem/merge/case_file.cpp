// The JSON form of a merge case, which docs/reference/merge.md describes.
#include "problem/merge/case.hpp"
#include "support/members.hpp"

namespace attnfuzz::merge {

void members(Members& m, MergeValues& values) {
  const MergeValues usual;
  m("seed", values.seed);
  m("lse_level", values.lse_level);
  m("lse_spread", values.lse_spread, usual.lse_spread);
  m("lse_gap", values.lse_gap, usual.lse_gap);
  m("pattern", values.pattern);
  m("gain", values.gain, usual.gain);
  m("empty", values.empty, usual.empty);
  m("empty_lse", values.empty_lse, usual.empty_lse);
  m("empty_output", values.empty_output);
}

void members(Members& root, Case& c) {
  root.nested("merge", [&](Members& m) {
    m.required("tokens", c.tokens);
    m.stated("heads", c.heads);
    m.stated("head_dim", c.head_dim);
    m.stated("dtype", c.dtype);
    m("fp32_partials", c.fp32_partials);
    m("with_lse", c.with_lse);
    m("values", c.values);
    m.nested("placement", [&](Members& placement) {
      for (const MergeTensor tensor : every<MergeTensor>()) placement(name_of(tensor), c.layout(tensor));
      placement("guard", c.guard);
      placement("launch", c.launch);
    });
  });
}

}  // namespace attnfuzz::merge
