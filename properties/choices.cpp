#include "properties/choices.hpp"

#include "problem/attention/values.hpp"

namespace attnfuzz {

std::uint64_t DerivedChoices::below(std::uint64_t bound) {
  state_ += 0x9e3779b97f4a7c15U;
  return mix_bits(state_) % bound;
}

}  // namespace attnfuzz
