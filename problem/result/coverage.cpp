#include "problem/result/coverage.hpp"

#include <algorithm>
#include <bit>

#include "problem/case.hpp"

namespace attnfuzz {
namespace {

// These number the combinations in colexicographic order. The arguments must be ascending.
constexpr std::size_t pair_index(std::size_t a, std::size_t b) { return b * (b - 1) / 2 + a; }
constexpr std::size_t triple_index(std::size_t a, std::size_t b, std::size_t c) {
  return c * (c - 1) * (c - 2) / 6 + pair_index(a, b);
}

std::size_t index_among_its_kind(std::span<const Item> items) {
  const auto [low, high] = std::ranges::minmax(items);
  return items.size() == 2 ? pair_index(low, high)
                           : triple_index(low, items[0] + items[1] + items[2] - low - high, high);
}

void set_bit(std::string& bits, std::size_t index, bool on) {
  if (index / 8 >= bits.size()) bits.resize(index / 8 + 1);
  const unsigned byte = static_cast<unsigned char>(bits[index / 8]);
  const unsigned bit = 1U << (index % 8);
  bits[index / 8] = static_cast<char>(on ? byte | bit : byte & ~bit);
}

std::int64_t bits_set_in(const std::string& bits) {
  std::int64_t count = 0;
  for (const char byte : bits) count += std::popcount(static_cast<unsigned char>(byte));
  return count;
}

void combine_bits(std::string& bits, std::string other, auto operation) {
  bits.resize(std::max(bits.size(), other.size()));
  other.resize(bits.size());
  std::ranges::transform(bits, other, bits.begin(), operation);
}

}  // namespace

Items items_of(const Case& c, Features claimed) {
  CallSizes sizes = sizes_of(c).front();
  for (const auto& [q, kv] : sizes.lengths) {
    if (q == 0) continue;
    sizes.quantities[Quantity::q_len] = std::max(sizes.quantities[Quantity::q_len], q);
    sizes.quantities[Quantity::kv_len] = std::max(sizes.quantities[Quantity::kv_len], kv.value_or(0));
  }
  Items items;
  if (sizes.quantities[Quantity::kv_len] == 0) return items;
  for (Item item = 0; item < kFirstDtypeItem; ++item) {
    const auto& [quantity, low, high] = kSizeClasses.at(item);
    const auto found = sizes.quantities.find(quantity);
    if (found != sizes.quantities.end() && found->second >= low && found->second <= high)
      items.push_back(item);
  }
  if (sizes.dtype) items.push_back(item_of(*sizes.dtype));
  for (const Feature feature : ((features_used(call_alone(c, 0)) & claimed) - kUnpairedFeatures).members())
    items.push_back(item_of(feature));
  return items;
}

Items with_item(Items items, Item item) {
  const auto place = std::ranges::lower_bound(items, item);
  if (place == items.end() || *place != item) items.insert(place, item);
  return items;
}

bool Combinations::has(std::span<const Item> combination) const {
  const std::string& bits = combination.size() == 2 ? pair_bits : triple_bits;
  const std::size_t index = index_among_its_kind(combination);
  return index / 8 < bits.size() && (static_cast<unsigned char>(bits[index / 8]) >> (index % 8) & 1U) != 0;
}

void Combinations::set(std::span<const Item> combination, bool on) {
  set_bit(combination.size() == 2 ? pair_bits : triple_bits, index_among_its_kind(combination), on);
}

void Combinations::set_all(const Items& items, bool on) {
  for (std::size_t c = 0; c < items.size(); ++c) {
    for (std::size_t b = 0; b < c; ++b) {
      set_bit(pair_bits, pair_index(items[b], items[c]), on);
      for (std::size_t a = 0; a < b; ++a)
        set_bit(triple_bits, triple_index(items[a], items[b], items[c]), on);
    }
  }
}

bool Combinations::has_any_with(Item item) const {
  for (Item other = 0; other < kItemCount; ++other) {
    if (other != item && has(std::array{item, other})) return true;
  }
  return false;
}

std::int64_t Combinations::pairs() const { return bits_set_in(pair_bits); }
std::int64_t Combinations::triples() const { return bits_set_in(triple_bits); }

Combinations& Combinations::operator|=(const Combinations& other) {
  combine_bits(pair_bits, other.pair_bits, std::bit_or<>());
  combine_bits(triple_bits, other.triple_bits, std::bit_or<>());
  return *this;
}

Combinations& Combinations::operator&=(const Combinations& other) {
  combine_bits(pair_bits, other.pair_bits, std::bit_and<>());
  combine_bits(triple_bits, other.triple_bits, std::bit_and<>());
  return *this;
}

/// A shard that ran further has found more of the combinations to be impossible.
void Coverage::add(const Coverage& other) {
  seen |= other.seen;
  if (!is_planned()) possible = other.possible;
  if (other.is_planned()) possible &= other.possible;
}

}  // namespace attnfuzz
