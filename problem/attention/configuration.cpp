#include "problem/attention/configuration.hpp"

#include <bit>

namespace attnfuzz {

Configuration configuration_of(const Call& call) {
  const auto number = [](auto value) { return static_cast<std::int64_t>(value); };
  const Options& options = call.options;
  const Placement& placement = call.placement;
  return {number(call.dtype),
          call.heads.kv,
          call.heads.group(),
          call.heads.qk_size,
          call.heads.v_size,
          number(options.causal),
          number(options.alignment),
          options.window_left,
          options.window_right,
          options.scale ? number(std::bit_cast<std::uint32_t>(*options.scale)) : -1,
          std::bit_cast<std::uint32_t>(options.softcap),
          options.temperature_len,
          call.has_request_slopes() ? 2 : number(!call.slopes.empty()),
          number(!options.sinks.empty()),
          call.mask ? number(call.mask->type) : -1,
          number(call.append),
          placement.paging ? placement.paging->page_size : 0,
          number(placement.with_lse),
          placement.splits,
          options.chunk,
          call.fp8 ? number(call.fp8->dtype) : -1,
          number(call.fp8 && call.fp8->with_q),
          number(call.v_in_k),
          placement.cache ? number(*placement.cache) : -1};
}

}  // namespace attnfuzz
