// The JSON form of a case of the delta rule, which docs/reference/delta-rule.md describes.
#include "problem/delta/case.hpp"
#include "support/members.hpp"

namespace attnfuzz::delta {

void members(Members& m, Values& values) {
  const Values usual;
  m("seed", values.seed);
  m("keys", values.keys);
  m("likeness", values.likeness);
  m("decay", values.decay, usual.decay);
  m("gates", values.gates);
  m("betas", values.betas);
  m("gain", values.gain, usual.gain);
  m("zero_rows", values.zero_rows);
  m("short_rows", values.short_rows);
  m("filler", values.filler);
}

void members(Members& m, Heads& heads) {
  m.stated("qk", heads.qk);
  m.stated("v", heads.v);
  m.stated("k_size", heads.k_size);
  m.stated("v_size", heads.v_size);
}

void members(Members& m, Sequence& sequence) {
  m("id", sequence.id);
  m("start", sequence.start);
  m.required("len", sequence.len);
  m("new", sequence.is_new);
  m("slots", sequence.slots);
  m("accepted", sequence.accepted, 1);
}

void members(Members& m, Pool& pool) {
  m.required("slots", pool.slots);
  m("pad", pool.pad);
  m("drafts", pool.drafts);
  m("has_initial_state", pool.has_initial_state);
}

void members(Members& m, Call& call) {
  Model& model = call.model;
  m.stated("dtype", model.dtype);
  m.stated("heads", model.heads);
  m("channel_gate", model.rule.channel_gate);
  m("gate", model.rule.gate);
  m("lower_bound", model.rule.lower_bound, kUsualLowerBound);
  m("l2norm", model.rule.l2norm);
  m("beta_sigmoid", model.rule.beta_sigmoid);
  m("negative_eigenvalues", model.rule.negative_eigenvalues);
  m("scale", model.rule.scale);
  m("narrow_gate", model.narrow_gate);
  m("wide_beta", model.wide_beta);
  m("narrow_state", model.narrow_state);
  m("v_first", model.v_first);
  m("packed", call.packed);
  m("initial_state", call.initial_state);
  m("final_state", call.final_state);
  m("pool", call.pool);
  m.required("sequences", call.sequences);
  m("values", call.values);
  m.nested("placement", [&](Members& placement) {
    for (const Tensor tensor : every<Tensor>()) placement(name_of(tensor), call.layout(tensor));
    placement("guard", call.guard);
    placement("launch", call.launch);
  });
}

void members(Members& root, Case& c) { root.stated("delta", c.calls); }

}  // namespace attnfuzz::delta
