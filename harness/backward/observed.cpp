#include "harness/backward/observed.hpp"

#include <deque>

#include "harness/attention/observed.hpp"
#include "harness/operations.hpp"

namespace attnfuzz::backward {
namespace {

/// Each hypothesis runs the whole oracle, so only calls up to this much work are used to test one.
constexpr std::int64_t kMostWorkToCompare = std::int64_t{1} << 28;

/// The dO that a kernel would read from the real buffer if it took the strides of `taken`.
LogicalUpstream read_with(const BackwardCall& seen, const Geometry& taken) {
  const Call& call = seen.c.call;
  const Geometry real = geometry_of(seen.c, Gradient::dout);
  const RowMap rows = gradient_rows(call, Tensor::out);
  const float filler = filler_value(call.placement.unused, call.dtype);
  const TensorView meant = seen.upstream.dout.from(0);
  std::vector<float> memory(real.span, filler);
  rows(real, [&](const Row& row) {
    for (int c = 0; c < call.heads.v_size && row.role == RowRole::used; ++c)
      memory[row.offset + real.column_offset(c)] = meant.at(row.token, row.head, c);
  });
  LogicalUpstream read = seen.upstream;
  rows(taken, [&](const Row& row) {
    for (int c = 0; c < call.heads.v_size && row.role == RowRole::used; ++c) {
      const std::int64_t at = real.offset + row.offset - taken.offset + taken.column_offset(c);
      store(call.dtype, at < real.span ? memory[at] : filler,
            read.dout.row(row.token, row.head) + std::int64_t{c} * bytes_of(call.dtype));
    }
  });
  return read;
}

/// Owns the data that an Evidence points to.
class OwnedEvidence {
 public:
  explicit OwnedEvidence(const BackwardCall& seen)
      : views_(seen), evidence_{views_.problem(), results_of(seen.gradients)} {
    if (!features_used(seen.c).has(Feature::strided_dout) && seen.c.call.placement.out == Layout{}) return;
    const auto add = [&](const char* text, const Layout& layout) {
      Pass other = seen.c;
      other.layout(Gradient::dout) = layout;
      other.dout.broadcast = {};
      const LogicalUpstream& read =
          misread_.emplace_back(read_with(seen, geometry_of(other, Gradient::dout)));
      evidence_.misread.push_back(
          {"dout_strides", text, misread_views_.emplace_back(views_of(seen.c.call, read))});
    };
    const Layout& of_out = seen.c.call.placement.out;
    if (of_out != Layout{}) add("with the strides of O", of_out);
    add(of_out != Layout{} ? "as if it were contiguous" : "as if it were contiguous, like O", {});
  }

  const oracle::backward::Evidence& evidence() const { return evidence_; }

 private:
  ProblemViews views_;
  std::deque<LogicalUpstream> misread_;
  std::deque<std::vector<oracle::backward::Upstream>> misread_views_;
  oracle::backward::Evidence evidence_;
};

}  // namespace

ProblemViews::ProblemViews(const BackwardCall& call)
    : requests_(attnfuzz::views_of(call.c.call, call.inputs)),
      upstream_(views_of(call.c.call, call.upstream)),
      problem_{call.semantics, requests_, upstream_} {
  if (!call.c.with_dmask) return;
  // An expanded mask has its full shape, and so has its gradient.
  const Mask& mask = *call.c.call.mask;
  const EnumSet<Axis> summed = mask.broadcasting == Broadcasting::expanded ? EnumSet<Axis>{} : mask.broadcast;
  problem_.dmask = {summed.has(Axis::batch), summed.has(Axis::token), summed.has(Axis::head),
                    summed.has(Axis::column)};
}

oracle::backward::Results results_of(const LogicalGradients& gradients) {
  oracle::backward::Results results;
  for (const auto& [output, tensor] : gradients) results[output] = tensor.from(0);
  return results;
}

Explanation explain_calls(const Contract& contract, const Observations& observations, int threads) {
  if (observations.find(Purpose::failing)->second.type() == typeid(ObservedCall)) {
    Observations forward;
    for (const auto& [purpose, seen] : observations) {
      const auto* both = std::any_cast<BackwardCall>(&seen);
      forward.emplace(purpose, both != nullptr ? both->forward : seen);
    }
    Explanation explanation = attention::explain_calls(contract, forward, threads);
    if (!explanation.where.empty())
      explanation.where.emplace_back("the forward pass is wrong, so the backward pass was not run");
    return explanation;
  }
  std::deque<OwnedEvidence> owned;
  std::vector<oracle::backward::Evidence> calls;
  for (const auto& [purpose, seen] : observations) {
    const auto* call = std::any_cast<BackwardCall>(&seen);
    const bool is_useful =
        call != nullptr && purpose == Purpose::alike && work_of(call->c) <= kMostWorkToCompare;
    if (purpose == Purpose::failing || is_useful) calls.push_back(owned.emplace_back(*call).evidence());
  }
  Explanation explanation = oracle::backward::explain(calls, threads);
  if (contract.with_forward && !explanation.where.empty())
    explanation.where.emplace_back("the forward pass is right, so the fault is in the backward pass");
  return explanation;
}

}  // namespace attnfuzz::backward
