// Passes in which a gradient sums very many terms. The forward pass has its long sums along the keys, and the
// backward pass also has them along the rows and the batch.
#include "properties/attention/generate/draw.hpp"
#include "properties/attention/large/large_calls.hpp"
#include "properties/backward/draw.hpp"
#include "properties/case_gen.hpp"

namespace attnfuzz::backward {
namespace {

enum class LongSum {
  rows_of_a_key,       ///< dK and dV sum the rows of one request.
  rows_of_a_batch,     ///< A sink's gradient sums the rows of all requests.
  keys_among_padding,  ///< The grid of the kernel for dK and dV must find one long request among very many.
};
constexpr std::array kLongSums{LongSum::rows_of_a_key, LongSum::rows_of_a_batch, LongSum::rows_of_a_key,
                               LongSum::rows_of_a_batch, LongSum::keys_among_padding};

bool allows(const Contract& contract, LongSum kind) {
  switch (kind) {
    case LongSum::rows_of_a_key: return attention::allows_many_rows_for_few_keys(contract);
    case LongSum::rows_of_a_batch: return contract.has(Feature::sinks);
    case LongSum::keys_among_padding: break;
  }
  return contract.form == Form::thd && contract.has(Feature::empty_requests) && !contract.restricts_lengths();
}

void draw_requests(Choices& choices, const Contract& contract, LongSum kind, Call& call) {
  const int past = choices.pick({1, 2, 17, 300, 1000});
  if (kind == LongSum::rows_of_a_batch) {
    const int rows = std::min({choices.between(17, 64), contract.max_q_len, contract.max_kv_len});
    attention::set_batch(contract, (choices.pick({1 << 13, 1 << 14}) + past) / rows + 1, call);
    for (Request& request : call.requests) request.q_len = request.kv_len = rows;
    return;
  }
  const bool is_tall = kind == LongSum::rows_of_a_key;
  const int count =
      (is_tall ? choices.pick({1 << 12, 1 << 13, 1 << 15}) : choices.pick({1 << 15, 1 << 16})) + past;
  attention::set_batch(contract, is_tall ? choices.between(1, 2) : count, call);
  for (std::size_t i = 0; i < call.requests.size(); i += 1021)
    call.requests[i].q_len = call.requests[i].kv_len = 1;
  Request& longest = call.requests[choices.below(call.requests.size())];
  longest.q_len = is_tall ? count : choices.between(1, 8);
  longest.kv_len = is_tall ? attention::draw_length(choices, call, 12) : choices.between(500, 4000);
}

}  // namespace

std::optional<Pass> draw_long_sums(Choices& choices, const Contract& contract, std::uint64_t seed,
                                   std::int64_t number) {
  using enum Feature;
  const LongSum kind = kLongSums[number % kLongSums.size()];
  if (!allows(contract, kind)) return std::nullopt;
  attention::Contract forward = forward_of(contract);
  if (kind == LongSum::rows_of_a_key) {
    // These would hide the few keys from nearly all of the rows.
    forward.features = attention::consistent(
        forward.features - (Features{causal, window, right_window, chunk} - forward.always));
  }
  Call call;
  RandomChoices of_run(rc::Random({seed, 0, 5, 0}));
  attention::draw_configuration(contract.compiles() ? of_run : choices, forward, call);
  attention::set_heads(forward, 1, kind == LongSum::rows_of_a_key ? choices.pick({1, 1, 2}) : 1, call.heads);
  call.heads.qk_size = call.heads.v_size =
      forward.head_dims_for(call).nearest(std::min(call.heads.qk_size, 16));
  draw_requests(choices, contract, kind, call);
  // These passes are too few to meet every option by chance, so two in three have all of them.
  if (kind == LongSum::rows_of_a_batch) choices.forced = {sinks};
  if (number % 3 != 0) choices.forced = {sinks, window, softcap, temperature, alibi};
  attention::finish_extreme_call(choices, forward, kind == LongSum::rows_of_a_key, call);
  Pass pass = draw_gradients(choices, contract, std::move(call));
  // Terms of one sign show an accumulator that is too narrow. Other values show a lost row.
  if (kind == LongSum::rows_of_a_batch || choices.one_in(3)) {
    pass.call.values = {.seed = pass.call.values.seed, .v = ValuePattern::one_sign};
    pass.call.values.score_gain =
        attention::gain_near(1 / (attention::score_scale_of(pass.call) * std::sqrt(pass.call.heads.qk_size)));
    pass.dout = {ValuePattern::one_sign, std::min(safe_gain(pass.call), 0x1p-3F), {}, pass.dout.broadcast};
  }
  return pass;
}

}  // namespace attnfuzz::backward
