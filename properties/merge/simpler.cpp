// The changes to a merge case that shrinking, triage and the search for a cause make.
#include <cmath>

#include "properties/merge/draw.hpp"

namespace attnfuzz::merge {
namespace {

class MergeEdits {
 public:
  explicit MergeEdits(const Case& c) : c_(c) {}

  Case& add() { return edited_.emplace_back(c_); }

  /// Tries values from `least` upwards, in ever smaller steps towards the present value.
  void reduce(int Case::* count, int least) {
    for (int step = c_.*count - least; step > 0; step /= 2) add().*count -= step;
  }

  /// Tries the default, and half the present value. Whole numbers keep the steps few and the file readable.
  void approach_default(float MergeValues::* number) {
    const float usual = MergeValues{}.*number;
    const float present = c_.values.*number;
    add().values.*number = usual;
    if (std::abs(present) > 1e6F) add().values.*number = std::copysign(1e6F, present);
    if (std::abs(present) >= 16) add().values.*number = std::trunc(present / 2);
  }

  std::vector<Case> take() { return std::move(edited_); }

 private:
  const Case& c_;
  std::vector<Case> edited_;
};

void forget_empty_parts(MergeValues& values, EnumSet<EmptyParts> kinds) {
  const MergeValues usual;
  values.empty = values.empty - kinds;
  if (!(values.empty - usual.empty).empty()) return;
  values.empty = usual.empty;
  values.empty_lse = usual.empty_lse;
  values.empty_output.reset();
}

}  // namespace

void remove_feature(Case& c, Feature feature, const Contract& /*contract*/) {
  switch (feature) {
    case Feature::lse:
      c.with_lse = false;
      c.layout(MergeTensor::lse) = {};
      return;
    case Feature::empty_batch: c.tokens = std::max(c.tokens, 1); return;
    case Feature::strides: c.layouts = {}; return;
    case Feature::stream: c.launch = Launch::default_stream; return;
    case Feature::fp32_partials: c.fp32_partials = false; return;
    case Feature::one_empty: return forget_empty_parts(c.values, {EmptyParts::a, EmptyParts::b});
    case Feature::both_empty: return forget_empty_parts(c.values, {EmptyParts::both});
    case Feature::plus_infinity: c.values.empty_lse = {EmptyLse::minus_infinity}; return;
    case Feature::dirty_empty: c.values.empty_output.reset(); return;
    default: return;
  }
}

std::vector<Case> simpler_cases(const Case& c, const Contract& contract) {
  constexpr std::uint32_t kSeeds = 4;
  MergeEdits edits(c);
  for (const Feature feature : kMergeFeatures.members()) remove_feature(edits.add(), feature, contract);
  // If all rows are of one kind, the first row shows the fault too, so the case can shrink to it.
  for (const EmptyParts kind : c.values.empty.members()) edits.add().values.empty = {kind};
  if (c.values.empty == EnumSet{EmptyParts::both}) edits.add().values.empty = {EmptyParts::a};
  for (const EmptyLse mark : c.values.empty_lse.members()) edits.add().values.empty_lse = {mark};
  edits.reduce(&Case::tokens, 1);
  edits.reduce(&Case::heads, 1);
  for (int step = c.head_dim - 1; step > 0; step /= 2) {
    const int size = contract.head_dims.nearest(c.head_dim - step);
    if (size < c.head_dim) edits.add().head_dim = size;
  }
  for (const MergeTensor tensor : every<MergeTensor>()) {
    edits.add().layout(tensor) = {};
    edits.add().layout(tensor).offset = 0;
    edits.add().layout(tensor).order.clear();
    for (const Axis axis : {Axis::token, Axis::head, Axis::column}) edits.add().layout(tensor).pad[axis] = 0;
  }
  edits.add().guard = Guard::after;
  edits.add().dtype = Dtype::bf16;
  edits.add().values.pattern = PartPattern::uniform;
  for (const auto number :
       {&MergeValues::gain, &MergeValues::lse_level, &MergeValues::lse_spread, &MergeValues::lse_gap})
    edits.approach_default(number);
  for (std::uint32_t seed = 0; seed < std::min(c.values.seed, kSeeds); ++seed) edits.add().values.seed = seed;
  return edits.take();
}

std::vector<FurtherCase> further_cases(const Case& c, int /*call*/, const Contract& contract,
                                       const CanRun& can_run) {
  std::vector<FurtherCase> cases;
  for (const int more : {1, 2}) {
    Case larger = c;
    larger.tokens = std::min(c.tokens + 6 * more, contract.max_tokens);
    larger.heads = std::min(c.heads + 2 * more, contract.max_heads);
    larger.values.seed += more;
    larger.values.pattern = PartPattern::uniform;
    larger.values.empty.set(EmptyParts::neither);
    if (can_run(larger)) cases.push_back({Purpose::alike, larger});
  }
  return cases;
}

}  // namespace attnfuzz::merge
