// Looks for a mistake under which the oracle reproduces a subject's wrong gradients.
#include <fmt/format.h>

#include <functional>
#include <numbers>
#include <set>
#include <utility>

#include "oracle/attention/causes/hypothesis.hpp"
#include "oracle/attention/cpu/row_rule.hpp"
#include "oracle/backward/exact.hpp"
#include "oracle/backward/judge.hpp"

namespace attnfuzz::oracle::backward {
namespace {

/// A call with its true gradients.
struct KnownCall {
  const Evidence& evidence;
  Method method;
  Gradients truth = gradients_of(evidence.problem, method);
};

struct Supposition {
  std::string name;
  std::string text;
  std::function<Gradients(const KnownCall&)> gradients;
};

Gradients under_mistake(const KnownCall& call, const Mistake& mistake) {
  Problem problem = call.evidence.problem;
  problem.mistake = mistake;
  return gradients_of(problem, call.method);
}

/// Calls `visit(id, token)` for each row in each head. `token` counts the rows of all requests.
void for_each_row(const Problem& problem, const auto& visit) {
  RowId id;
  std::int64_t token = 0;
  for (const RequestInputs& request : problem.requests) {
    for (id.row = 0; id.row < request.q_len; ++id.row, ++token) {
      for (id.head = 0; id.head < problem.semantics.heads.q; ++id.head) visit(id, token);
    }
    ++id.request;
  }
}

/// Replaces dO or dLSE with fp32 values that `element(id, token, column)` gives.
Gradients with_upstream(const KnownCall& call, TensorView Upstream::* which, int columns,
                        const auto& element) {
  Problem problem = call.evidence.problem;
  std::vector<float> values;
  for_each_row(problem, [&](const RowId& id, std::int64_t token) {
    for (int c = 0; c < columns; ++c) values.push_back(static_cast<float>(element(id, token, c)));
  });
  std::vector<Upstream> upstream(problem.upstream.begin(), problem.upstream.end());
  const std::int64_t stride = std::int64_t{problem.semantics.heads.q} * columns;
  const float* next = values.data();
  for (std::size_t r = 0; r < upstream.size(); ++r) {
    upstream[r].*which = {reinterpret_cast<const std::byte*>(next), Dtype::fp32, stride, columns};
    next += problem.requests[r].q_len * stride;
  }
  problem.upstream = upstream;
  return gradients_of(problem, call.method);
}

/// The row sum of dO·O, as the given dO makes it.
double row_sum(const KnownCall& call, std::span<const Upstream> upstream, const RowId& id,
               std::int64_t token) {
  const Bounded& out = call.truth[Output::out];
  double sum = 0;
  for (int c = 0; c < out.columns; ++c)
    sum += upstream[id.request].dout.at(id.row, id.head, c) * out.values[out.index(token, id.head, c)];
  return sum;
}

/// δ is dO·O less dLSE, so any other δ amounts to another dLSE. `delta` gives it for a row.
Gradients with_delta(const KnownCall& call, const auto& delta) {
  const Problem& problem = call.evidence.problem;
  const double unit = problem.semantics.conventions.lse_base == LseBase::two ? std::numbers::ln2 : 1;
  return with_upstream(call, &Upstream::dlse, 1, [&](const RowId& id, std::int64_t token, int) {
    return (row_sum(call, problem.upstream, id, token) - delta(id, token)) * unit;
  });
}

void add_mask_hypotheses(const Options& stated, std::vector<Supposition>& all) {
  const auto add = [&](const char* name, const char* text, const std::function<void(Options&)>& change) {
    Options changed = stated;
    change(changed);
    if (changed == stated) return;
    all.push_back({name, text, [change](const KnownCall& call) {
                     Options options = call.evidence.problem.semantics.options;
                     change(options);
                     return under_mistake(call, {.mask = options});
                   }});
  };
  add("causal", "the backward pass has no causal mask", [](Options& o) { o.causal = false; });
  add("window", "the backward pass ignores the window",
      [](Options& o) { o.window_left = o.window_right = -1; });
  add("chunk", "the backward pass ignores the chunks", [](Options& o) { o.chunk = 0; });
  add("alignment", "the backward pass aligns its mask to the other corner", [](Options& o) {
    o.alignment = o.alignment == Alignment::top_left ? Alignment::bottom_right : Alignment::top_left;
  });
  add("window_right", "the backward pass's mask ends 1 key too late", [](Options& o) {
    if (o.causal || o.window_right >= 0)
      o.window_right = std::exchange(o.causal, false) ? 1 : o.window_right + 1;
  });
  add("window_left", "the backward pass's window starts 1 key too early",
      [](Options& o) { o.window_left += o.window_left >= 0 ? 1 : 0; });
  add("window_left", "the backward pass's window starts 1 key too late",
      [](Options& o) { o.window_left -= o.window_left > 0 ? 1 : 0; });
}

/// Only the query head at position `member` of each group has a dO.
Gradients of_one_member(const KnownCall& call, int member) {
  const Problem& problem = call.evidence.problem;
  const Heads& heads = problem.semantics.heads;
  return with_upstream(call, &Upstream::dout, heads.v_size, [&](const RowId& id, std::int64_t, int c) {
    return id.head % heads.group() == member ? problem.upstream[id.request].dout.at(id.row, id.head, c) : 0;
  });
}

/// Each query head's dK and dV are right, but those of head h are added to KV head h % heads.kv.
Gradients with_interleaved_groups(const KnownCall& call) {
  const Heads& heads = call.evidence.problem.semantics.heads;
  Gradients summed = call.truth;
  for (int member = 0; member < heads.group(); ++member) {
    const Gradients part = of_one_member(call, member);
    for (const Output output : {Output::dk, Output::dv}) {
      Bounded& sum = summed[output];
      if (member == 0) sum.values = sum.bounds = std::vector<double>(sum.values.size());
      for (std::int64_t n = 0; n < std::ssize(sum.values); ++n) {
        const auto q_head = static_cast<int>(n / sum.columns % heads.kv) * heads.group() + member;
        const std::int64_t to = sum.index(n / sum.columns / heads.kv, q_head % heads.kv, n % sum.columns);
        sum.values[to] += part[output].values[n];
        sum.bounds[to] += part[output].bounds[n];
      }
    }
  }
  return summed;
}

void add_group_hypotheses(const Heads& heads, std::vector<Supposition>& all) {
  // The last hypothesis runs the oracle once for each head of a group.
  constexpr int kLargestGroup = 16;
  if (heads.group() == 1) return;
  all.push_back({"gqa", "only the first query head of each group is counted",
                 [](const KnownCall& call) { return of_one_member(call, 0); }});
  all.push_back({"gqa", "only the last query head of each group is counted", [](const KnownCall& call) {
                   return of_one_member(call, call.evidence.problem.semantics.heads.group() - 1);
                 }});
  if (heads.kv > 1 && heads.group() <= kLargestGroup)
    all.push_back(
        {"gqa", "query head h is added to KV head h % Hkv instead of h / group", with_interleaved_groups});
}

void add_upstream_hypotheses(const Evidence& failing, std::vector<Supposition>& all) {
  const Problem& stated = failing.problem;
  all.push_back({"delta", "dS leaves out the row sum of dO * O", [](const KnownCall& call) {
                   return with_delta(call, [](const RowId&, std::int64_t) { return 0.0; });
                 }});
  if (!stated.upstream.empty() && stated.upstream.front().dlse.data != nullptr) {
    all.push_back({"dlse", "the gradient of the log-sum-exp is ignored", [](const KnownCall& call) {
                     return with_upstream(call, &Upstream::dlse, 1, [](auto&&...) { return 0.0; });
                   }});
  }
  for (std::size_t n = 0; n < failing.misread.size(); ++n) {
    const MisreadUpstream& misread = failing.misread[n];
    all.push_back({misread.name, "dO is read " + misread.text, [n](const KnownCall& call) {
                     Problem problem = call.evidence.problem;
                     problem.upstream = call.evidence.misread.at(n).upstream;
                     return gradients_of(problem, call.method);
                   }});
    all.push_back(
        {misread.name, "the row sums of dO * O read dO " + misread.text, [n](const KnownCall& call) {
           return with_delta(call, [&](const RowId& id, std::int64_t token) {
             const TensorView& dlse = call.evidence.problem.upstream[id.request].dlse;
             return row_sum(call, call.evidence.misread.at(n).upstream, id, token) -
                    (dlse.data != nullptr ? dlse.at(id.row, id.head, 0) : 0);
           });
         }});
  }
}

/// Tries the factors that kernels commonly lose or repeat.
void add_factor_hypotheses(const Semantics& stated, std::vector<Supposition>& all) {
  const auto add = [&](const char* name, const char* text, double (*factor)(const Semantics&)) {
    const double own = factor(stated);
    if (!std::isfinite(own) || own == 1) return;
    all.push_back({name, text, [factor](const KnownCall& call) {
                     Gradients scaled = call.truth;
                     const double by = factor(call.evidence.problem.semantics);
                     for (const Output output : kGradientOutputs) {
                       for (double& value : scaled[output].values) value *= by;
                       for (double& bound : scaled[output].bounds)
                         bound *= bound < kInfinity ? std::abs(by) : 1;
                     }
                     return scaled;
                   }});
  };
  add("scale", "the softmax scale is left out", [](const Semantics& s) { return 1 / scale_of(s); });
  add("scale", "the softmax scale is applied twice", [](const Semantics& s) { return scale_of(s); });
  add("scale", "the result is multiplied by the default scale instead of the call's",
      [](const Semantics& s) { return s.options.scale ? 1 / std::sqrt(s.heads.qk_size) / scale_of(s) : 1; });
  add("log2", "a factor of log2(e) is left in", [](const Semantics&) { return std::numbers::log2e; });
  add("log2", "a factor of ln(2) is left in", [](const Semantics&) { return std::numbers::ln2; });
  add("sign", "the sign is reversed", [](const Semantics&) { return -1.0; });
  add("gqa", "a group's query heads are averaged instead of summed",
      [](const Semantics& s) { return 1.0 / s.heads.group(); });
}

/// Whether all elements are within their bounds. Unless `may_be_loose`, all of those must be finite.
bool matches(const Bounded& exact, const TensorView& got, bool may_be_loose) {
  std::int64_t wrong = 0;
  std::int64_t unbounded = 0;
  for_each_element(exact, got, [&](auto, auto, auto, const Element& element, float value) {
    wrong += element.admits(value) ? 0 : 1;
    unbounded += element.bound == kInfinity ? 1 : 0;
  });
  return wrong == 0 && (may_be_loose || unbounded == 0);
}

/// Returns the steps that a contract could declare, and under which every gradient of every call passes.
std::vector<Cause> excusing_steps(std::span<const KnownCall> calls) {
  const Problem& stated = calls.front().evidence.problem;
  std::vector<Cause> steps;
  for (const FaultModel& step : arithmetic_faults(stated.semantics, stated.requests)) {
    const auto passes = [&](const KnownCall& call) {
      Problem problem = call.evidence.problem;
      step.on_call(problem.semantics);
      Gradients widened = gradients_of(problem, call.method);
      const Verdict verdict = judge(problem, widened, call.evidence.results, {.confirms = false});
      return !verdict.mismatch && (&call != calls.data() || !verdict.unjudged);
    };
    // Either operand may carry the scale in a backward pass.
    const char* operand = step.name == name_of(Step::scaled_q) ? "K or " : "";
    if (std::ranges::all_of(calls, passes)) steps.push_back({{{step.name}}, operand + step.text});
  }
  // This step allows far more than the others, so it would also excuse any of them.
  const auto is_widest = [](const Cause& step) {
    return step.departures[0].name == name_of(Step::narrow_scores);
  };
  if (steps.size() > 1) std::erase_if(steps, is_widest);
  return steps;
}

}  // namespace

Explanation explain(std::span<const Evidence> calls, int threads) {
  std::vector<KnownCall> known;
  for (const Evidence& call : calls) known.push_back({call, {Precision::cpu, threads}});
  const KnownCall& failing = known.front();
  Explanation explanation;
  describe_errors(failing.evidence, failing.truth, explanation);

  // A mistake may lie in the kernel of one gradient only, so the gradients that are right need not fit it.
  std::set<Output> wrong;
  std::vector<std::string_view> symbols;
  for (const auto& [output, got] : failing.evidence.results) {
    if (matches(failing.truth[output], got, true)) continue;
    wrong.insert(output);
    symbols.push_back(symbol_of(output));
  }
  if (wrong.empty()) return explanation;

  const Semantics& semantics = failing.evidence.problem.semantics;
  std::vector<Supposition> hypotheses;
  add_mask_hypotheses(semantics.options, hypotheses);
  if (semantics.options.softcap > 0) {
    hypotheses.push_back({"softcap", "the derivative of the soft cap is left out",
                          [](const KnownCall& call) { return under_mistake(call, {.ignores_cap = true}); }});
  }
  add_upstream_hypotheses(failing.evidence, hypotheses);
  add_group_hypotheses(semantics.heads, hypotheses);
  add_factor_hypotheses(semantics, hypotheses);
  for (const Supposition& hypothesis : hypotheses) {
    const auto fits = [&](const KnownCall& call) {
      const Gradients supposed = hypothesis.gradients(call);
      return std::ranges::all_of(wrong, [&](Output output) {
        return matches(supposed[output], call.evidence.results.at(output), &call != &failing);
      });
    };
    if (!fits(failing)) continue;
    const Cause cause{{{hypothesis.name}},
                      fmt::format("in {}, {}", fmt::join(symbols, " and "), hypothesis.text)};
    if (std::ranges::all_of(std::span(known).subspan(1), fits)) {
      explanation.causes.push_back(cause);
    } else if (!explanation.nearest) {
      explanation.nearest = cause;
    }
  }
  if (explanation.causes.empty()) explanation.consistent_with = excusing_steps(known);
  if (!explanation.causes.empty() || !explanation.consistent_with.empty()) explanation.nearest.reset();
  explanation.is_refuted = explanation.nearest.has_value();
  return explanation;
}

}  // namespace attnfuzz::oracle::backward
