// Converts between packed tokens and a view with an explicit q_len axis.
#include "checks.hpp"

namespace attnfuzz::kernels {

using namespace planning;
using std::to_string;

Expected<QueryAxes> add_query_axis(TokenAxis packed, Ints q_lens) {
  if (Status status = check_tokens("q_lens", q_lens, 0); !status.ok()) return {status};
  if (Status status = check_at_least("tokens", packed.tokens, 0); !status.ok()) return {status};
  QueryAxes axes{.requests = static_cast<int>(q_lens.size()), .token_stride = packed.token_stride};
  axes.q_len = q_lens.empty() ? 0 : packed.tokens / axes.requests;
  if (axes.requests * axes.q_len != packed.tokens)
    return {refuse(to_string(packed.tokens) + " tokens do not divide among a batch of " +
                   to_string(axes.requests))};

  while (!q_lens.empty() && q_lens.back() == 0) q_lens = q_lens.first(q_lens.size() - 1);
  for (std::size_t i = 0; i < q_lens.size(); ++i) {
    if (q_lens[i] != axes.q_len)
      return {
          refuse_entry("q_lens", i, q_lens[i], "but the tokens come to " + to_string(axes.q_len) + " each")};
  }
  if (__builtin_mul_overflow(packed.token_stride, axes.q_len, &axes.request_stride))
    return {refuse("token_stride times q_len overflows")};
  return {{}, axes};
}

Expected<TokenAxis> drop_query_axis(QueryAxes axes) {
  if (Status status = check_at_least("requests", axes.requests, 0); !status.ok()) return {status};
  if (Status status = check_at_least("q_len", axes.q_len, 0); !status.ok()) return {status};
  TokenAxis packed{.token_stride = axes.token_stride};
  if (__builtin_mul_overflow(axes.requests, axes.q_len, &packed.tokens))
    return {refuse("requests times q_len is past 2^31 - 1")};

  // The stride of an axis of size 1 is never used, so it may be anything.
  if (axes.requests <= 1 || axes.q_len == 0) return {{}, packed};
  if (axes.q_len == 1) return {{}, {packed.tokens, axes.request_stride}};
  if (axes.request_stride % axes.q_len != 0 || axes.request_stride / axes.q_len != axes.token_stride)
    return {refuse("request_stride is " + to_string(axes.request_stride) + ", not q_len times token_stride")};
  return {{}, packed};
}

}  // namespace attnfuzz::kernels
