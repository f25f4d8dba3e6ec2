#include "harness/backward/values.hpp"

namespace attnfuzz::backward {

LogicalUpstream make_upstream(const Pass& c) {
  const Call& call = c.call;
  const std::int64_t rows = extents_of(call).q_rows;
  const EnumSet<Axis> broadcast = c.dout.broadcast;
  // The complement of the seed makes dO independent of V.
  const Values values{
      .seed = ~call.values.seed, .v = c.dout.pattern, .v_gain = c.dout.gain, .probes = c.dout.probes};
  const Values of_lse{.seed = ~call.values.seed - 1, .v_gain = c.dout.gain * call.values.v_gain};
  LogicalUpstream made{DenseTensor(call.dtype, rows, call.heads.q, call.heads.v_size),
                       DenseTensor(Dtype::fp32, c.with_dlse ? rows : 0, call.heads.q, 1)};
  const bool shares_requests = broadcast.has(call.placement.form == Form::thd ? Axis::token : Axis::batch);
  // Requests that share their memory count their rows from the end of the longest.
  const int longest = extents_of(call).max_q_len;
  std::vector<float> columns(call.heads.v_size);
  std::int64_t token = 0;
  for (const Request& request : call.requests) {
    for (int row = 0; row < request.q_len; ++row, ++token) {
      const int position =
          broadcast.has(Axis::token) ? 0 : (shares_requests ? longest : request.q_len) - 1 - row;
      for (int head = 0; head < call.heads.q; ++head) {
        fill_v(values,
               {shares_requests ? 0 : request.sequence, position, broadcast.has(Axis::head) ? 0 : head},
               columns);
        if (broadcast.has(Axis::column)) std::ranges::fill(columns, float{columns.front()});
        store_saturating(call.dtype, columns, made.dout.row(token, head));
        if (!c.with_dlse) continue;
        const std::span one = std::span(columns).first(1);
        fill_v(of_lse, {request.sequence, request.q_len - 1 - row, head}, one);
        store_saturating(Dtype::fp32, one, made.dlse.row(token, head));
      }
    }
  }
  return made;
}

std::vector<oracle::backward::Upstream> views_of(const Call& call, const LogicalUpstream& upstream) {
  std::vector<oracle::backward::Upstream> views;
  std::int64_t token = 0;
  for (const Request& request : call.requests) {
    views.push_back(
        {upstream.dout.from(token), upstream.dlse.empty() ? TensorView{} : upstream.dlse.from(token)});
    token += request.q_len;
  }
  return views;
}

LogicalOutputs saved_results(const oracle::backward::Gradients& exact, Dtype dtype) {
  const auto rounded = [&](Output output, Dtype to) {
    const oracle::backward::Bounded& from = exact[output];
    DenseTensor tensor(to, from.tokens, from.heads, static_cast<int>(from.columns));
    std::byte* target = tensor.row(0, 0);
    for (std::size_t n = 0; n < from.values.size(); ++n)
      store(to, static_cast<float>(from.values[n]), target + n * bytes_of(to));
    return tensor;
  };
  return {rounded(Output::out, dtype), rounded(Output::lse, Dtype::fp32)};
}

}  // namespace attnfuzz::backward
