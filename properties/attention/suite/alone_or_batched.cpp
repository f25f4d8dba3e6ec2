#include <optional>
#include <utility>

#include "problem/attention/shapes.hpp"
#include "properties/attention/generate/conform.hpp"
#include "properties/attention/operation.hpp"

namespace attnfuzz::attention {
namespace {

/// Kernels choose tiles and splits by a batch's longest request. So a decode with a long history is most
/// likely to change its bits when a prompt is beside it. Random lengths seldom make that pair.
std::optional<Case> draw_decode_beside_prompt(Choices& choices, const Contract& contract) {
  constexpr std::int64_t kMostWork = 1 << 25;
  // Windows, chunks and top-left alignment would hide most of the history.
  Contract plain = contract;
  plain.features = consistent(plain.features - Features{Feature::far_offsets, Feature::shared_pages,
                                                        Feature::window, Feature::chunk, Feature::top_left});
  Call batch = draw_call(choices, plain, Size::tiny);
  if (batch.requests.size() < 2) return std::nullopt;
  batch.requests.resize(2);
  Request& decode = batch.requests.front();
  Request& prompt = batch.requests.back();
  decode.q_len = choices.pick({1, 1, 2, 4});
  decode.kv_len = 128 + draw_length(choices, batch, 600);
  prompt.q_len = prompt.kv_len = choices.pick({32, 64, 128}) + draw_length(choices, batch, 8);
  conform(batch, plain);
  if (work_of(batch) > kMostWork) return std::nullopt;
  // With plain values every key has some weight, so any change in the order of the sums shows.
  batch.values = {.seed = batch.values.seed};
  if (batch.placement.paging) draw_pages(choices, plain, batch);

  Call alone = batch;
  alone.requests.resize(1);
  conform(alone, plain);
  if (choices.one_in(2)) std::swap(batch.requests.front(), batch.requests.back());
  const Case c{{batch, alone}};
  return is_valid(c) && !violation(contract, c) ? std::optional(c) : std::nullopt;
}

Case draw_alone_or_batched(Choices& choices, const Contract& contract, Size largest) {
  if (contract.bitwise.has(Variation::batch) && largest > Size::small && choices.one_in(2)) {
    for (int tries = 0; tries < 8; ++tries) {
      if (std::optional<Case> pair = draw_decode_beside_prompt(choices, contract)) return std::move(*pair);
    }
  }
  const Call batch = draw_small_call(choices, contract, largest);
  Call other = batch;
  choices.shuffle(other.requests);
  if (other.requests.size() > 1 && !choices.one_in(4)) other.requests.resize(1);
  conform(other, contract);
  return Case{{batch, other}};
}

}  // namespace

extern const Property kAloneOrBatched{"alone-or-batched",
                                      "a request is right by itself and among others, in any order",
                                      2,
                                      {Feature::several_requests},
                                      draw_alone_or_batched};

}  // namespace attnfuzz::attention
