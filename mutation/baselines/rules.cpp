#include "mutation/baselines/rules.hpp"

#include <cmath>

#include "mutation/baselines/eager.hpp"
#include "oracle/attention/evaluate.hpp"

namespace attnfuzz::baselines {
namespace {

bool is_close(const oracle::Element& exact, double got) {
  return got == exact.value ||
         (std::isfinite(exact.value) && exact.error(got) <= 2e-2 + 1e-2 * std::abs(exact.value));
}

}  // namespace

double times_eager(const Call& call) { return call.slopes.empty() && !call.has_request_slopes() ? 2 : 8; }

void raise_to(double& largest, double error) {
  if (std::isnan(error) || error > largest) largest = error;
}

Rejections judge_by_tolerance(const ObservedCall& observed) {
  const auto requests = views_of(observed.call, observed.inputs);
  const auto results = views_of(observed.call, observed.outputs);
  Eager eager(observed.semantics, requests);
  bool out_close = true;
  bool lse_close = true;
  double own_error = 0;
  double eager_error = 0;
  oracle::evaluate(
      {observed.semantics, requests, observed.rows}, {}, [&](std::span<const oracle::RowAnswer> answers) {
        for (const auto& [id, out, lse, largest_weight] : answers) {
          const oracle::RequestOutputs& result = results[id.request];
          const Floats by_eager = eager.output(id);
          for (int c = 0; c < std::ssize(out); ++c) {
            const double got = result.out.at(id.row, id.head, c);
            out_close = out_close && is_close(out[c], got);
            raise_to(own_error, out[c].error(got));
            raise_to(eager_error, out[c].error(by_eager[c]));
          }
          lse_close =
              lse_close && (result.lse.data == nullptr || is_close(lse, result.lse.at(id.row, id.head, 0)));
        }
      });
  return {!(out_close && lse_close),
          !(own_error <= times_eager(observed.call) * eager_error + 1e-5 && lse_close)};
}

}  // namespace attnfuzz::baselines
