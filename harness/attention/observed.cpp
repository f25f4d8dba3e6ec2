#include "harness/attention/observed.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <unordered_map>

#include "harness/attention/key_maps.hpp"
#include "harness/attention/rows.hpp"
#include "harness/attention/stages/stage_causes.hpp"
#include "harness/operations.hpp"
#include "oracle/attention/explain.hpp"
#include "problem/attention/shapes.hpp"
#include "problem/attention/stages.hpp"

namespace attnfuzz {
namespace {

/// The inputs that a kernel would read if it ignored the table, and took page n + r * pitch for request r.
LogicalInputs without_table(const ObservedCall& seen, std::int64_t pitch) {
  const Call& call = seen.call;
  const int page_size = call.placement.paging->page_size;
  std::map<std::int64_t, std::int64_t> token_in_slot;
  std::int64_t token = 0;
  for (const Request& request : call.requests) {
    for (int key = 0; key < request.kv_len; ++key)
      token_in_slot[std::int64_t{request.pages[key / page_size]} * page_size + key % page_size] = token++;
  }

  LogicalInputs read = with_copied_keys(seen.inputs);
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

/// Other cache layouts are tried only up to this size, because each needs an element-wise copy of K and V.
constexpr std::size_t kMostCacheBytes = 1 << 21;

/// The inputs that a kernel would read if it assumed that K and V have the geometry that `taken` returns.
LogicalInputs in_other_cache(const ObservedCall& seen, const std::function<Geometry(Tensor)>& taken) {
  const Call& call = seen.call;
  const auto for_each_element = [&](Tensor tensor, const Geometry& geometry, const auto& visit) {
    for_each_row(call, tensor, geometry, [&](const Row& row) {
      for (std::int64_t column = 0; column < geometry.sizes[Axis::column]; ++column)
        visit(row, column, row.offset + geometry.column_offset(column));
    });
  };
  const auto values_of = [](Tensor tensor) {
    return tensor == Tensor::k ? &LogicalInputs::k : &LogicalInputs::v;
  };
  const Dtype dtype = dtype_of(call, Tensor::k);
  std::array<std::unordered_map<std::int64_t, float>, 2> buffers;
  const auto buffer_of = [&](Tensor tensor) -> auto& {
    return buffers.at(tensor == Tensor::v && !shares_buffer(call) ? 1 : 0);
  };
  for (const Tensor tensor : {Tensor::k, Tensor::v}) {
    const TensorView meant = (seen.inputs.*values_of(tensor)).from(0);
    for_each_element(tensor, geometry_of(call, extents_of(call), tensor),
                     [&](const Row& row, std::int64_t column, std::int64_t offset) {
                       buffer_of(tensor)[offset] = meant.at(row.token, row.head, column);
                     });
  }
  LogicalInputs read = with_copied_keys(seen.inputs);
  for (const Tensor tensor : {Tensor::k, Tensor::v}) {
    for_each_element(tensor, taken(tensor), [&](const Row& row, std::int64_t column, std::int64_t offset) {
      const auto found = buffer_of(tensor).find(offset);
      store(dtype,
            found != buffer_of(tensor).end() ? found->second : filler_value(call.placement.unused, dtype),
            (read.*values_of(tensor)).row(row.token, row.head) + column * bytes_of(dtype));
    });
  }
  return read;
}

/// Misread inputs are tried only up to this size, because each is a copy of K and V.
constexpr std::size_t kMostMisreadBytes = 1 << 26;

/// Whether the first element of some row of the output is the filler, if that is a distinctive number.
bool shows_filler(const ObservedCall& seen) {
  const float filler = filler_value(seen.call.placement.unused, seen.call.dtype);
  if (filler == 0 || !std::isfinite(filler)) return false;
  const TensorView out = seen.outputs.out.from(0);
  std::int64_t token = 0;
  for (const Request& request : seen.call.requests) {
    for (int row = 0; row < request.q_len; ++row) {
      if (out.at(token++, 0, 0) == filler) return true;
    }
  }
  return false;
}

/// Owns the data that an oracle::Evidence points to.
class OwnedEvidence {
 public:
  OwnedEvidence(const ObservedCall& seen, bool with_other_caches, bool with_other_tables,
                std::span<const KeyMap> maps)
      : seen_(seen),
        requests_(views_of(seen.call, seen.inputs)),
        outputs_(views_of(seen.call, seen.outputs)) {
    for (const KeyMap& map : maps) add(map.name, map.text, read_through(map, seen.call, seen.inputs));
    if (!seen.call.placement.paging || !with_other_tables) return;
    if (with_other_caches) add_other_caches(*seen.call.placement.cache);
    add("page_table_ignored", "the page table is ignored, and each request reads pages 0, 1, 2 and so on",
        without_table(seen, 0));
    if (seen.call.requests.size() < 2) return;
    add("pages_in_order",
        "the page table is ignored, and each entry's index in the table is used as its page id",
        without_table(seen, extents_of(seen.call).table_width));
  }

  oracle::Evidence evidence() const {
    const auto& paging = seen_.call.placement.paging;
    return {{seen_.semantics, requests_, seen_.rows},
            outputs_,
            others_,
            paging ? paging->page_size : 0,
            seen_.call.has_tree()};
  }

 private:
  void add(std::string name, std::string text, LogicalInputs inputs) {
    other_views_.push_back(views_of(seen_.call, other_inputs_.emplace_back(std::move(inputs))));
    others_.push_back({std::move(name), std::move(text), other_views_.back()});
  }

  void add_other_caches(CacheLayout meant) {
    const Extents extents = extents_of(seen_.call);
    Call other = seen_.call;
    for (const CacheLayout layout : every<CacheLayout>()) {
      if (layout == meant || is_fused(layout) != is_fused(meant) ||
          (other.v_in_k && layout == CacheLayout::vllm_v0))
        continue;
      other.placement.cache = layout;
      add(fmt::format("cache_read_as_{}", name_of(layout)),
          fmt::format("the cache is read as {}, not {}", name_of(layout), name_of(meant)),
          in_other_cache(seen_, [&](Tensor tensor) { return geometry_of(other, extents, tensor); }));
    }
    if (meant != CacheLayout::vllm_v0 || !seen_.call.fp8) return;
    other.placement.cache = meant;
    other.fp8.reset();
    other.dtype = Dtype::fp16;
    add("k_groups_of_16_bit_cache", "K's columns are read in groups of 8, as in a 16-bit cache",
        in_other_cache(seen_, [&](Tensor tensor) { return geometry_of(other, extents, tensor); }));
  }

  const ObservedCall& seen_;
  std::vector<oracle::RequestInputs> requests_;
  std::vector<oracle::RequestOutputs> outputs_;
  std::deque<LogicalInputs> other_inputs_;
  std::deque<std::vector<oracle::RequestInputs>> other_views_;
  std::vector<oracle::OtherInputs> others_;
};

}  // namespace

Explanation attention::explain_calls(const Contract& /*contract*/, const Observations& observations,
                                     int threads) {
  const bool with_other_caches = std::all_of(observations.begin(), observations.end(), [](const auto& one) {
    const auto& seen = std::any_cast<const ObservedCall&>(one.second);
    return seen.call.placement.cache && !seen.call.scaled && seen.inputs.k.bytes().size() <= kMostCacheBytes;
  });
  const auto& failing = std::any_cast<const ObservedCall&>(observations.find(Purpose::failing)->second);
  const bool has_statistics = !failing.outputs.lse_of_keys.empty() || !failing.outputs.max_logits.empty();
  if (has_statistics && has_right_output(failing, threads))
    return {.causes = statistics_causes(failing, threads), .where = {"the output is within its bound"}};
  const bool with_other_tables = failing.inputs.k.bytes().size() <= kMostMisreadBytes;
  std::deque<OwnedEvidence> owned;
  const auto evidence_for = [&](Purpose purpose, std::span<const KeyMap> maps) {
    const bool is_searched = purpose != Purpose::census && purpose != Purpose::contrast;
    std::vector<oracle::Evidence> found;
    for (auto [one, end] = observations.equal_range(purpose); one != end; ++one) {
      found.push_back(owned
                          .emplace_back(std::any_cast<const ObservedCall&>(one->second), with_other_caches,
                                        is_searched && with_other_tables, maps)
                          .evidence());
    }
    return found;
  };
  const std::optional<oracle::Substitution> substitution =
      oracle::find_substitution(evidence_for(Purpose::census, {}));
  const std::vector<KeyMap> maps =
      substitution ? key_maps_for(*substitution, failing.call) : std::vector<KeyMap>{};
  Explanation explanation =
      oracle::explain(evidence_for(Purpose::failing, maps).front(), threads,
                      {evidence_for(Purpose::alike, maps), evidence_for(Purpose::probe, maps),
                       evidence_for(Purpose::contrast, {})});
  // The probes' own account assumes that a row reads only its own V.
  if (substitution) explanation.keys = {substitution->text};
  if (explanation.causes.empty() && shows_filler(failing)) {
    explanation.where.push_back(
        fmt::format("the output holds {}, which fills the unused memory, so the kernel seems to read a slot "
                    "that has no key",
                    filler_value(failing.call.placement.unused, failing.call.dtype)));
  }
  if (!failing.given) return explanation;

  std::vector calls{&failing};
  for (auto [one, end] = observations.equal_range(Purpose::alike); one != end; ++one) {
    const auto& seen = std::any_cast<const ObservedCall&>(one->second);
    if (seen.given && stage_features(seen.given->call).has_all(stage_features(failing.given->call)))
      calls.push_back(&seen);
  }
  explanation.prefer(stage_causes(calls, threads));
  if (failing.given->call.lists)
    explanation.where.emplace_back(
        "here each query row counts as a request, whose keys are the valid entries of its list");
  return explanation;
}

}  // namespace attnfuzz
