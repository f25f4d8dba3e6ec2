#include "harness/observed.hpp"

#include <cstring>
#include <deque>

#include "harness/stage.hpp"
#include "oracle/explain.hpp"
#include "problem/shapes.hpp"

namespace attnfuzz {
namespace {

/// The inputs of a kernel that takes a request's n-th page to be page n + `pitch` · its index.
LogicalInputs without_table(const ObservedCall& seen, std::int64_t pitch) {
  const Call& call = seen.call;
  const int page_size = call.placement.paging->page_size;
  std::map<std::int64_t, std::int64_t> token_in_slot;
  std::int64_t token = 0;
  for (const Request& request : call.requests) {
    for (int key = 0; key < request.kv_len; ++key)
      token_in_slot[std::int64_t{request.pages[key / page_size]} * page_size + key % page_size] = token++;
  }

  LogicalInputs read = seen.inputs;
  for (const auto tensor : {&LogicalInputs::k, &LogicalInputs::v}) {
    const DenseTensor& meant = seen.inputs.*tensor;
    const std::size_t elements = std::size_t{1} * call.heads.kv * meant.columns();
    const Dtype dtype = meant.dtype();
    const float filler = filler_value(call.placement.unused, dtype);
    token = 0;
    for (std::int64_t r = 0; r < std::ssize(call.requests); ++r) {
      for (int key = 0; key < call.requests[r].kv_len; ++key) {
        std::byte* target = (read.*tensor).row(token++, 0);
        if (const auto source = token_in_slot.find(r * pitch * page_size + key);
            source != token_in_slot.end()) {
          std::memcpy(target, meant.row(source->second, 0), elements * bytes_of(dtype));
        } else {
          for (std::size_t n = 0; n < elements; ++n) store(dtype, filler, target + n * bytes_of(dtype));
        }
      }
    }
  }
  return read;
}

/// Owns what a piece of evidence points to.
class Exhibit {
 public:
  explicit Exhibit(const ObservedCall& seen)
      : seen_(seen),
        requests_(views_of(seen.call, seen.inputs)),
        outputs_(views_of(seen.call, seen.outputs)) {
    if (!seen.call.placement.paging) return;
    add("page_table_ignored", "the page table is ignored, and each request reads pages 0, 1, 2 and so on", 0);
    if (seen.call.requests.size() < 2) return;
    add("pages_in_order",
        "the page table is ignored, and each entry is taken to hold its own place in the table",
        extents_of(seen.call).table_width);
  }

  oracle::Evidence evidence() const {
    const auto& paging = seen_.call.placement.paging;
    return {{seen_.semantics, requests_, seen_.rows}, outputs_, others_, paging ? paging->page_size : 0};
  }

 private:
  void add(const char* name, const char* text, std::int64_t pitch) {
    other_views_.push_back(views_of(seen_.call, other_inputs_.emplace_back(without_table(seen_, pitch))));
    others_.push_back({name, text, other_views_.back()});
  }

  const ObservedCall& seen_;
  std::vector<oracle::RequestInputs> requests_;
  std::vector<oracle::RequestOutputs> outputs_;
  std::deque<LogicalInputs> other_inputs_;
  std::deque<std::vector<oracle::RequestInputs>> other_views_;
  std::vector<oracle::OtherInputs> others_;
};

}  // namespace

Explanation explain(const Observations& observations, int threads) {
  std::deque<Exhibit> exhibits;
  std::map<Purpose, std::vector<oracle::Evidence>> evidence;
  for (const auto& [purpose, seen] : observations)
    evidence[purpose].push_back(exhibits.emplace_back(seen).evidence());
  if (!evidence.contains(Purpose::failing)) return {};
  return oracle::explain(evidence[Purpose::failing].front(), threads,
                         {evidence[Purpose::alike], evidence[Purpose::probe]});
}

}  // namespace attnfuzz
