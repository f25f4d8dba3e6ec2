#include "harness/attention/key_maps.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "harness/memory/guarded_tensors.hpp"
#include "support/words.hpp"

namespace attnfuzz {

std::vector<KeyMap> key_maps_for(const oracle::Substitution& substitution, const Call& call) {
  using Key = KeyMap::Key;
  std::vector<KeyMap> maps;
  const auto add = [&](const std::string& name, const std::string& text,
                       const std::function<Key(Key)>& source_of) {
    maps.push_back({name, text, source_of});
    if (!call.v_in_k) maps.push_back({name + "_in_v", "in V only, " + text, source_of, true});
  };
  if (const std::int64_t source = substitution.request; source != substitution.row.request) {
    const std::int64_t step = source - substitution.row.request;
    const std::int64_t last = std::ssize(call.requests) - 1;
    add("keys_of_one_request", fmt::format("every request reads the keys of request {}", source),
        [=](Key key) { return Key{source, key.position}; });
    if (last > 1) {
      add("keys_of_nearby_request",
          fmt::format("request r reads the keys of request r {} {}", step < 0 ? '-' : '+', std::abs(step)),
          [=](Key key) { return Key{std::clamp<std::int64_t>(key.request + step, 0, last), key.position}; });
    }
    return maps;
  }
  const std::int64_t missed = substitution.missed.front();
  const std::int64_t distance = missed - substitution.instead.front();
  const std::int64_t page = call.placement.paging ? call.placement.paging->page_size : 0;
  if (distance <= 0) return maps;
  if (distance <= missed % std::max<std::int64_t>(page, 1)) {
    add("slot_modulo", fmt::format("slot s of a page is read as slot s mod {}", with_commas(distance)),
        [=](Key key) {
          return Key{key.request, key.position / page * page + key.position % page % distance};
        });
  }
  add("key_modulo", fmt::format("key j is read as key j mod {}", with_commas(distance)),
      [=](Key key) { return Key{key.request, key.position % distance}; });
  if (page > 0 && distance % page == 0) {
    add("earlier_page",
        fmt::format("each page from the one with key {} on is read {} too early", with_commas(missed),
                    counted(distance / page, "page")),
        [=](Key key) { return Key{key.request, key.position - (key.position >= missed ? distance : 0)}; });
  }
  return maps;
}

LogicalInputs read_through(const KeyMap& map, const Call& call, const LogicalInputs& inputs) {
  std::vector<std::int64_t> starts{0};
  for (const Request& request : call.requests) starts.push_back(starts.back() + request.kv_len);
  LogicalInputs read = with_copied_keys(inputs);
  for (const auto tensor : {&LogicalInputs::k, &LogicalInputs::v}) {
    if (map.only_v && tensor == &LogicalInputs::k) continue;
    const DenseTensor& meant = inputs.*tensor;
    const std::size_t elements = std::size_t{1} * call.heads.kv * meant.columns();
    const int element = bytes_of(meant.dtype());
    for (std::int64_t request = 0; request < std::ssize(call.requests); ++request) {
      for (std::int64_t position = 0; position < call.requests[request].kv_len; ++position) {
        const KeyMap::Key source = map.source_of({request, position});
        std::byte* target = (read.*tensor).row(starts[request] + position, 0);
        if (source.position < call.requests[source.request].kv_len) {
          std::memcpy(target, meant.row(starts[source.request] + source.position, 0), elements * element);
          continue;
        }
        for (std::size_t n = 0; n < elements; ++n)
          store(meant.dtype(), filler_value(call.placement.unused, meant.dtype()), target + n * element);
      }
    }
  }
  return read;
}

}  // namespace attnfuzz
