// A state that is rounded to 16 bits, although it should be fp32.
#include <fmt/format.h>

#include "oracle/delta/causes/fitted.hpp"

namespace attnfuzz::oracle::linear {
namespace {

bool has_only_values_of(Dtype dtype, const std::vector<Matrix>& states) {
  const auto holds = [&](double value) { return round_to(dtype, static_cast<float>(value)) == value; };
  return std::ranges::all_of(states,
                             [&](const Matrix& state) { return std::ranges::all_of(state.all(), holds); });
}

/// Whether the first head's states are stored in fp32, and have fewer bits than the exact ones need.
bool stores_only(Dtype dtype, const SeenCall& call) {
  const SeenHead& seen = call.heads.front();
  return !seen.got.states.empty() && call.sequence_of(seen).snapshots.front().state.dtype == Dtype::fp32 &&
         has_only_values_of(dtype, seen.got.states) &&
         !has_only_values_of(dtype, follow(call.inputs_of(seen)).states);
}

bool is_reproduced_by_a_carry(Dtype dtype, const SeenCall& call) {
  const SeenHead& seen = call.heads.front();
  const Head head = call.inputs_of(seen);
  const std::array<Carry, 6> carries{
      {{dtype, 1, true, true}, {dtype, 1, true}, {dtype, 1}, {dtype, 16}, {dtype, 32}, {dtype, 64}}};
  return std::ranges::any_of(carries,
                             [&](const Carry& carry) { return reproduces(call, seen, follow(head, carry)); });
}

/// Whether the head's errors are at most a few times those of a kernel that rounds its state in every step.
/// No model can follow such a kernel for long, because one rounding that falls the other way changes later
/// ones.
bool has_errors_of_a_carry(Dtype dtype, const SeenCall& call, const SeenHead& seen) {
  const Head head = call.inputs_of(seen);
  const Results exact = follow(head);
  const Results modelled = follow(head, Carry{dtype, 1, true, true});
  const double roundoff = std::max(unit_roundoff(dtype), unit_roundoff(head.dtype));
  const auto is_alike = [&](const Matrix& right, const Matrix& model, const Matrix& got) {
    double error = 0;
    double usual = 0;
    for (std::size_t i = 0; i < right.all().size(); ++i) {
      const double value = right.all()[i];
      error += std::pow(got.all()[i] - value, 2);
      usual += std::pow(model.all()[i] - value, 2) + std::pow(roundoff * value, 2);
    }
    return error <= 16 * usual;
  };
  for (std::size_t n = 0; n < exact.states.size(); ++n) {
    if (!is_alike(exact.states[n], modelled.states[n], seen.got.states[n])) return false;
  }
  return is_alike(exact.out, modelled.out, seen.got.out);
}

bool have_errors_of_a_carry(Dtype dtype, SeenCalls calls) {
  return std::ranges::all_of(calls, [&](const SeenCall& call) {
    return std::ranges::all_of(call.heads, [&](const SeenHead& seen) {
      return !seen.is_wrong() || has_errors_of_a_carry(dtype, call, seen);
    });
  });
}

}  // namespace

void find_narrow_state(SeenCalls calls, Explanation& explanation) {
  const SeenCall& failing = calls.front();
  const Dtype own = failing.problem.q.dtype;
  const auto with_narrow_states = [&](Problem& wider) {
    for (Sequence& sequence : wider.sequences) {
      for (Snapshot& snapshot : sequence.snapshots) snapshot.state.dtype = own;
    }
  };
  if (own != Dtype::fp32 && stores_only(own, failing) && passes_with(calls, with_narrow_states)) {
    return explanation.consistent_with.push_back(
        {{{"narrow_state"}},
         fmt::format("the state is rounded to {}, although it is stored in fp32", name_of(own))});
  }
  // Most values of bf16 are also values of fp16, so it comes first.
  for (const Dtype dtype : {Dtype::bf16, Dtype::fp16}) {
    if ((stores_only(dtype, failing) || is_reproduced_by_a_carry(dtype, failing)) &&
        have_errors_of_a_carry(dtype, calls))
      return explanation.causes.push_back(
          {{{"state_in_16_bits"}},
           fmt::format("the state is carried in {}, and not in fp32", name_of(dtype))});
  }
}

}  // namespace attnfuzz::oracle::linear
